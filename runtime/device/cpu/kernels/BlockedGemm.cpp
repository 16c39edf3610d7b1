// A block of `b` is copied into panels of a tile's width, which stay in the second-level cache while all of `a` passes
// by in bands of rows. The copies give bfloat16 the form that the tiles take, so no operand is ever widened whole. The
// tiles fetch the next band and the next block meanwhile, since weights come from main memory and are used once.

#include "runtime/device/cpu/kernels/BlockedGemm.h"

#include "runtime/device/AlignedMapping.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <deque>
#include <utility>

namespace fsdpc::cpu {
namespace {

/// In words.
constexpr int64_t kMaxDepth = 512;
constexpr int64_t kMaxBandRows = 8 * Tile::kRows;
constexpr int64_t kBandRows = 2 * Tile::kRows;
/// The next block is fetched during this many last rows, or it would be evicted before its use.
constexpr int64_t kFetchingRows = 256;

int64_t divideUp(int64_t count, int64_t size) { return (count + size - 1) / size; }

/// The size of the fewest equal parts that are at most `limit`, in whole units.
int64_t evenPart(int64_t count, int64_t limit, int64_t unit) {
  const int64_t units = divideUp(count, unit);
  return divideUp(units, divideUp(units, std::max<int64_t>(1, limit / unit))) * unit;
}

struct Scratch {
  static constexpr int64_t kPanelFloats = 192 << 10;
  static constexpr int64_t kSumFloats = 256 << 10;

  float band[kMaxBandRows * kMaxDepth];
  float panels[kPanelFloats];
  float sums[kSumFloats];

  /// It is one huge page. The second-level cache goes by physical addresses, which small pages would scatter.
  static Scratch &ofThisThread() {
    static_assert(sizeof(Scratch) <= kHugePageBytes);
    thread_local const AlignedMapping mapping(kHugePageBytes, PROT_READ | PROT_WRITE);
    [[maybe_unused]] thread_local const int advised = ::madvise(mapping.bytes().data(), kHugePageBytes, MADV_HUGEPAGE);
    return *reinterpret_cast<Scratch *>(mapping.bytes().data());
  }
};

/// A band fits the first-level cache. That of a transposed `a` is as wide as can be, since its rows share cache lines.
int64_t bandRowsOf(const Product &block) {
  static const int64_t transposedRows = ::sysconf(_SC_LEVEL1_DCACHE_SIZE) >= 48 << 10 ? kMaxBandRows : kMaxBandRows / 2;
  return block.a.isTransposed ? transposedRows : kBandRows;
}

Factor bandOf(const Product &block, int64_t row) {
  return block.a.part(row, std::min(bandRowsOf(block), block.out.count - row), 0, block.depth());
}

/// Multiplies a panel by some rows of `a`, which are words already.
class TileRunner {
public:
  explicit TileRunner(const TileKernels &kernels) : kernels_(kernels) {}

  /// Of `tile`, it takes the panel, the leading dimensions, the depth and the lookaheads.
  void run(const float *a, bool isTransposed, const Product &product, int64_t firstRow, int64_t rows, int64_t column) {
    const int64_t columns = std::min(kernels_.columns, product.out.length - column);
    const auto &multiplies =
        kernels_.multiplies[isTransposed ? 1 : 0][(columns - 1) >> std::countr_zero<uint64_t>(kernels_.lanes)];
    const bool isWhole = (columns & (kernels_.lanes - 1)) == 0;
    tile.alpha = product.alpha;
    tile.beta = isWhole ? product.beta : 0;
    for (int64_t row = 0; row < rows; row += Tile::kRows) {
      const int64_t count = std::min<int64_t>(Tile::kRows, rows - row);
      tile.a = a + (isTransposed ? row : row * tile.aLeading);
      tile.out = product.out.part(firstRow + row, count, column, columns);
      if (product.beta != 0)
        tile.addend = product.addend.part(firstRow + row, count, column, columns);
      if (isWhole) {
        multiplies[count - 1](tile);
        continue;
      }
      const Runs out =
          std::exchange(tile.out, {reinterpret_cast<std::byte *>(edge_), count, columns, kernels_.columns});
      multiplies[count - 1](tile);
      kernels_.finish(edge_, kernels_.columns, product.beta, tile.addend, out);
    }
  }

  Tile tile;

private:
  const TileKernels &kernels_;
  /// For a tile whose columns end within a vector.
  alignas(kLineBytes) float edge_[Tile::kRows * Tile::kMaxVectors * kLineFloats];
};

/// A block is a product of some of the columns and terms.
class Worker {
public:
  explicit Worker(const TileKernels &kernels) : kernels_(kernels), runner_(kernels) {}

  void split(const Product &product, std::deque<Product> &blocks) {
    const int64_t maxWords = product.a.isTransposed ? kMaxDepth / 2 : kMaxDepth;
    const int64_t words = evenPart(kernels_.wordsOf(product.depth()), maxWords, kLineFloats);
    const int64_t depth = words * kernels_.termsOfWord;
    const int64_t columns = evenPart(product.out.length, panelFloatsFor(product.a, words) / words, kernels_.columns);
    // A result in float32 holds the sums of earlier blocks itself.
    const bool keepsSums = product.out.isBFloat16 && depth < product.depth();
    const auto add = [&](int64_t row, int64_t rows, int64_t column, int64_t first) {
      Product block = product.part(row, std::min(rows, product.out.count - row), column,
                                   std::min(columns, product.out.length - column));
      const int64_t terms = std::min(depth, product.depth() - first);
      block.a = block.a.part(0, block.out.count, first, terms);
      block.b = block.b.part(first, terms, 0, block.out.length);
      const Runs sums =
          keepsSums ? Runs{reinterpret_cast<std::byte *>(scratch_.sums), block.out.count, block.out.length, columns}
                    : block.out;
      if (first > 0)
        std::tie(block.addend, block.beta) = std::pair(sums, 1.0F);
      if (first + terms < product.depth())
        block.out = sums;
      blocks.push_back(block);
    };
    if (!keepsSums) {
      for (int64_t first = 0; first < product.depth(); first += depth)
        for (int64_t column = 0; column < product.out.length; column += columns)
          add(0, product.out.count, column, first);
      return;
    }
    const int64_t rows = evenPart(product.out.count, Scratch::kSumFloats / columns, Tile::kRows);
    for (int64_t row = 0; row < product.out.count; row += rows)
      for (int64_t column = 0; column < product.out.length; column += columns)
        for (int64_t first = 0; first < product.depth(); first += depth)
          add(row, rows, column, first);
  }

  void run(const Product &block, const Product *next) {
    Tile &tile = runner_.tile;
    tile = {.bLeading = kernels_.columns, .depth = kernels_.wordsOf(block.depth())};
    pack(block.b);
    const int64_t stepsOfTileRow = divideUp(block.out.length, kernels_.columns) * (tile.depth / Tile::kDepthOfStep);
    const auto stepsOf = [&](int64_t rows) { return rows / Tile::kRows * stepsOfTileRow; };
    const int64_t bandRows = bandRowsOf(block);
    bool fetchesBlock = next == nullptr;
    for (int64_t row = 0; row < block.out.count; row += bandRows) {
      const int64_t left = block.out.count - row;
      if (left <= kFetchingRows && !std::exchange(fetchesBlock, true))
        tile.ofB = {next->b.runs, stepsOf(left)};
      if (left > bandRows)
        tile.ofA = {bandOf(block, row + bandRows).runs, stepsOf(bandRows) * 7 / 8};
      else if (next != nullptr)
        tile.ofA = {bandOf(*next, 0).runs, stepsOf(left)};
      runBand(block, row);
    }
  }

private:
  bool isReadInPlace(const Factor &a) const { return !a.isTransposed && kernels_.areWords(a.runs); }

  /// Nothing hides the fetching of a first block, so blocks are narrow, unless `a` costs much to pass by again.
  int64_t panelFloatsFor(const Factor &a, int64_t words) const {
    static const int64_t cacheFloats = std::max<int64_t>(::sysconf(_SC_LEVEL2_CACHE_SIZE), 512 << 10) / 4;
    if (!isReadInPlace(a))
      return std::min(cacheFloats * 2 / 5, Scratch::kPanelFloats);
    return std::min(cacheFloats / (a.rows() * words <= cacheFloats / 2 ? 10 : 4), Scratch::kPanelFloats);
  }

  void pack(const Factor &b) {
    // Rows are read a few at a time, so that reads run along them.
    const int64_t group = b.isTransposed ? b.rows() : 8;
    const auto copy = b.isTransposed ? kernels_.transpose : kernels_.copyAcross;
    for (int64_t row = 0; row < b.rows(); row += group)
      for (int64_t column = 0; column < b.columns(); column += kernels_.columns)
        copy(
            b.part(row, std::min(group, b.rows() - row), column, std::min(kernels_.columns, b.columns() - column)).runs,
            scratch_.panels + (column * runner_.tile.depth) + (kernels_.wordsOf(row) * kernels_.columns),
            kernels_.columns);
  }

  void runBand(const Product &block, int64_t row) {
    const Factor band = bandOf(block, row);
    Tile &tile = runner_.tile;
    const float *words = scratch_.band;
    if (isReadInPlace(band)) {
      words = band.runs.floats();
      tile.aLeading = kernels_.wordsOf(band.runs.leading);
    } else {
      tile.aLeading = band.isTransposed ? bandRowsOf(block) : kMaxDepth + kLineFloats;
      (band.isTransposed ? kernels_.copyAcross : kernels_.copyAlong)(band.runs, scratch_.band, tile.aLeading);
    }
    for (int64_t column = 0; column < block.out.length; column += kernels_.columns) {
      tile.b = scratch_.panels + (column * tile.depth);
      runner_.run(words, band.isTransposed, block, row, band.rows(), column);
    }
  }

  const TileKernels &kernels_;
  Scratch &scratch_ = Scratch::ofThisThread();
  TileRunner runner_;
};

} // namespace

void blockedGemm(const TileKernels &kernels, const std::function<std::optional<Product>()> &next) {
  Worker worker(kernels);
  std::deque<Product> blocks;
  for (bool hasMore = true; hasMore || !blocks.empty();) {
    if (hasMore && blocks.size() < 2) {
      const std::optional<Product> product = next();
      hasMore = product.has_value();
      if (hasMore)
        worker.split(*product, blocks);
      continue;
    }
    worker.run(blocks[0], blocks.size() > 1 ? &blocks[1] : nullptr);
    blocks.pop_front();
  }
}

void smallGemm(const TileKernels &kernels, const Product &product) {
  TileRunner runner(kernels);
  runner.tile = {.aLeading = product.a.runs.leading, .bLeading = product.b.runs.leading, .depth = product.depth()};
  for (int64_t column = 0; column < product.out.length; column += kernels.columns) {
    runner.tile.b = product.b.runs.floats() + column;
    runner.run(product.a.runs.floats(), product.a.isTransposed, product, 0, product.out.count, column);
  }
}

} // namespace fsdpc::cpu
