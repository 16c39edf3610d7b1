#include "runtime/device/cpu/kernels/Gemm.h"

#include "runtime/device/cpu/kernels/BlockedGemm.h"

#include <ATen/Parallel.h>
#include <ATen/ops/from_blob.h>

#include <atomic>
#include <numeric>

namespace fsdpc::cpu {
namespace {

/// A thread is worth waking for this many multiplications.
constexpr double kMinWorkOfThread = 1 << 18;

double workOf(const Product &product) {
  return static_cast<double>(product.out.count) * static_cast<double>(product.out.length * product.depth());
}

/// Cuts a product into a grid of at most `count` parts. Each part reads its rows of `a` and copies its columns of `b`.
void cut(const Product &product, int64_t count, int64_t lanes, std::vector<Product> &parts) {
  const auto sizeOf = [](int64_t all, int64_t ways, int64_t unit) {
    return (all + (ways * unit) - 1) / (ways * unit) * unit;
  };
  int64_t rows = product.out.count;
  int64_t columns = product.out.length;
  const auto cost = [](int64_t height, int64_t width) { return (height + 32) * (width + 16); };
  for (int64_t down = 1; down <= count; ++down) {
    const int64_t height = sizeOf(product.out.count, down, 1);
    const int64_t width = sizeOf(product.out.length, count / down, lanes);
    if (cost(height, width) < cost(rows, columns))
      std::tie(rows, columns) = std::pair(height, width);
  }
  for (int64_t row = 0; row < product.out.count; row += rows)
    for (int64_t column = 0; column < product.out.length; column += columns)
      parts.push_back(product.part(row, std::min(rows, product.out.count - row), column,
                                   std::min(columns, product.out.length - column)));
}

void multiplyInBlocks(std::span<const Product> products) {
  const auto isOfPairs = [](const Product &each) { return each.a.runs.isBFloat16 && each.b.runs.isBFloat16; };
  const TileKernels &kernels = findTileKernels(std::ranges::all_of(products, isOfPairs));
  const double work = std::transform_reduce(products.begin(), products.end(), 0.0, std::plus(), workOf);
  const double threads = std::clamp<double>(std::floor(work / kMinWorkOfThread), 1, at::get_num_threads());
  std::vector<Product> parts;
  for (const Product &product : products)
    cut(product, std::llround(std::ceil(threads * (workOf(product) / work))), kernels.lanes, parts);
  const int64_t busy = std::min(static_cast<int64_t>(threads), std::ssize(parts));
  std::atomic<int64_t> untaken = busy;
  at::parallel_for(0, busy, 1, [&](int64_t own, int64_t end) {
    blockedGemm(kernels, [&]() -> std::optional<Product> {
      const int64_t number = own < end ? own++ : untaken++;
      return number < std::ssize(parts) ? std::optional(parts[number]) : std::nullopt;
    });
  });
}

at::Tensor asTensor(const Factor &matrix) {
  const Runs &runs = matrix.runs;
  const at::Tensor rows = at::from_blob(runs.data, {runs.count, runs.length}, {runs.leading, 1}, at::kFloat);
  return matrix.isTransposed ? rows.t() : rows;
}

void multiplyWithAten(const Product &product) {
  asTensor({product.out}).addmm_(asTensor(product.a), asTensor(product.b), product.beta, product.alpha);
}

template <void (*kLibrary)(const Product &)> void multiplyEach(std::span<const Product> products) {
  const auto multiplyRange = [&](int64_t begin, int64_t end) {
    for (const Product &product : products.subspan(begin, end - begin)) {
      if (product.beta != 0 && product.addend.data != product.out.data)
        asTensor({product.out}).copy_(asTensor({product.addend}));
      kLibrary(product);
    }
  };
  // With fewer matmuls than threads, each matmul takes all the threads instead.
  if (std::ssize(products) < at::get_num_threads())
    multiplyRange(0, std::ssize(products));
  else
    at::parallel_for(0, std::ssize(products), 1, multiplyRange);
}

} // namespace

constexpr Gemm kOwnGemm{multiplyInBlocks, /*takesBFloat16=*/true};
constexpr Gemm kAtenGemm{multiplyEach<multiplyWithAten>};
#ifdef FSDPC_HAS_ONEDNN
constexpr Gemm kOneDnnGemm{multiplyEach<multiplyWithOneDnn>};
#else
constexpr Gemm kOneDnnGemm{nullptr};
#endif

} // namespace fsdpc::cpu
