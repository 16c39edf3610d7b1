// The CPU's own GEMM, with each set of kernels that this processor can run. Small integers make every sum exact.

#include "runtime/device/cpu/kernels/BlockedGemm.h"
#include "runtime/device/cpu/kernels/Kernels.h"

#include <ATen/Context.h>
#include <ATen/Parallel.h>
#include <ATen/ops/full.h>
#include <ATen/ops/randint.h>
#include <ATen/ops/randn.h>
#include <ATen/ops/tensor.h>
#include <gtest/gtest.h>

#include <random>

namespace fsdpc::cpu {
namespace {

class GemmTest : public testing::Test {
protected:
  void SetUp() override { at::manual_seed(0); }
  int64_t draw(int64_t low, int64_t high) { return std::uniform_int_distribution(low, high)(random); }
  at::ScalarType drawDtype() { return draw(0, 1) == 0 ? at::kFloat : at::kBFloat16; }

  /// NaNs lie between the rows, so reading past one shows.
  at::Tensor integers(int64_t rows, int64_t columns, at::ScalarType dtype) {
    const int64_t gap = draw(0, 3);
    return at::full({rows, gap + columns}, NAN, dtype).slice(1, gap).copy_(at::randint(-4, 5, {rows, columns}));
  }

  static Runs runsOf(const at::Tensor &rows) {
    return {static_cast<std::byte *>(rows.data_ptr()), rows.size(0), rows.size(1), rows.stride(0),
            rows.scalar_type() == at::kBFloat16};
  }

  void check(const TileKernels &kernels, int64_t rows, int64_t columns, int64_t depth) {
    SCOPED_TRACE(testing::Message() << rows << " x " << columns << " x " << depth << ", lanes " << kernels.lanes);
    const auto factor = [&](int64_t height, int64_t width) {
      const at::ScalarType dtype = kernels.termsOfWord == 2 ? at::kBFloat16 : drawDtype();
      const bool isTransposed = draw(0, 1) == 1;
      const at::Tensor stored = isTransposed ? integers(width, height, dtype) : integers(height, width, dtype);
      return std::pair(isTransposed ? stored.t() : stored, Factor{runsOf(stored), isTransposed});
    };
    const auto [a, left] = factor(rows, depth);
    const auto [b, right] = factor(depth, columns);
    const at::Tensor out = integers(rows, columns, drawDtype());
    const at::Tensor addend = draw(0, 1) == 0 ? out : integers(rows, columns, drawDtype());
    const auto alpha = static_cast<float>(draw(1, 2));
    const auto beta = static_cast<float>(draw(0, 2));
    const at::Tensor expected = addend.to(at::kDouble).addmm(a.to(at::kDouble), b.to(at::kDouble), beta, alpha);
    if (beta == 0)
      addend.fill_(NAN);
    std::optional product = Product{left, right, runsOf(out), runsOf(addend), alpha, beta};
    blockedGemm(kernels, [&] { return std::exchange(product, std::nullopt); });
    EXPECT_TRUE(out.equal(expected.to(out.scalar_type())));
  }

  static std::vector<TileKernels> allKernels() {
    std::vector<TileKernels> all(availableTileKernels().begin(), availableTileKernels().end());
    all.push_back(findTileKernels(/*areBFloat16=*/true));
    return all;
  }

  std::mt19937_64 random{0}; // NOLINT(bugprone-random-generator-seed): a failure must repeat.
};

TEST_F(GemmTest, EveryTileAndEdgeIsExact) {
  for (const TileKernels &kernels : allKernels())
    for (int round = 0; round < 300; ++round)
      check(kernels, draw(1, 20), draw(1, 130), draw(1, 70));
}

TEST_F(GemmTest, ManyBlocksAreRoundedOnce) {
  for (const TileKernels &kernels : allKernels()) {
    for (int round = 0; round < 6; ++round) {
      check(kernels, draw(50, 110), draw(1, 70), draw(1030, 2500));
      check(kernels, draw(1, 14), draw(900, 1500), draw(500, 1100));
    }
    for (int round = 0; round < 3; ++round)
      check(kernels, draw(1400, 1500), draw(200, 260), draw(1030, 1100));
  }
}

TEST_F(GemmTest, TheNumberOfThreadsChangesNoBit) {
  const int threadsBefore = at::get_num_threads();
  for (const at::ScalarType dtype : {at::kFloat, at::kBFloat16}) {
    const std::vector<c10::IValue> factors = {at::randn({1201, 131}, dtype).t(), at::randn({1201, 203}, dtype)};
    std::vector<at::Tensor> results;
    for (const int threads : {1, 3}) {
      at::set_num_threads(threads);
      ASSERT_TRUE(matmul(kOwnGemm, {factors, {&results.emplace_back(at::full({131, 203}, NAN, dtype)), 1}}));
    }
    EXPECT_TRUE(results[0].equal(results[1]));
  }
  at::set_num_threads(threadsBefore);
}

TEST_F(GemmTest, GroupsMayBeEmptyAndLeaveRowsOver) {
  const std::vector<int32_t> ends = {0, 7, 7, 30, 31};
  for (const Gemm gemm : {kOwnGemm, kAtenGemm}) {
    for (const at::ScalarType dtype : {at::kFloat, at::kBFloat16}) {
      const at::Tensor rows = integers(35, 19, dtype);
      const at::Tensor stacked = at::randint(-4, 5, {5, 21, 19}, dtype).mT();
      const at::Tensor out = at::full({35, 21}, NAN, dtype);
      ASSERT_TRUE(groupedMatmul(gemm, {std::vector<c10::IValue>{rows, stacked, at::tensor(ends), {}}, {&out, 1}}));
      const at::Tensor incoming = integers(35, 21, dtype);
      const at::Tensor sums = at::full({5, 19, 21}, NAN, dtype);
      ASSERT_TRUE(
          groupedMatmul(gemm, {std::vector<c10::IValue>{rows.t(), incoming, at::tensor(ends), {}}, {&sums, 1}}));
      for (int64_t group = 0, begin = 0; group < std::ssize(ends); begin = ends[group++]) {
        const at::Tensor own = rows.slice(0, begin, ends[group]).to(at::kDouble);
        EXPECT_TRUE(out.slice(0, begin, ends[group]).equal(own.mm(stacked[group].to(at::kDouble)).to(dtype)));
        EXPECT_TRUE(sums[group].equal(own.t().mm(incoming.slice(0, begin, ends[group]).to(at::kDouble)).to(dtype)));
      }
      EXPECT_EQ(out.slice(0, ends.back()).count_nonzero().item<int64_t>(), 0);
    }
  }
}

} // namespace
} // namespace fsdpc::cpu
