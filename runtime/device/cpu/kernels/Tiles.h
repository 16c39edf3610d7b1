#pragma once

// The inner loops of a matmul, compiled for each width of vectors.

#include "runtime/device/cpu/kernels/Product.h"

#include <array>
#include <span>

namespace fsdpc::cpu {

inline constexpr int64_t kLineBytes = 64;
inline constexpr int64_t kLineFloats = kLineBytes / sizeof(float);

/// Brings runs into the second-level cache, line by line. A tile takes a step between its multiplications, so the
/// operands of later tiles arrive while it computes. The lines are spread evenly over the steps, because each one in
/// flight takes a buffer from the tile's own loads.
class Lookahead {
public:
  Lookahead() = default;
  Lookahead(const Runs &runs, int64_t steps);

  [[gnu::always_inline]] void step() {
    credit_ += creditOfStep_;
    if (credit_ < 0)
      return;
    credit_ -= kCreditOfLine;
    __builtin_prefetch(run_ + offset_, 0, 2);
    offset_ += kLineBytes;
    if (offset_ < runBytes_)
      return;
    offset_ = 0;
    run_ += leadingBytes_;
    if (--runs_ == 0)
      creditOfStep_ = 0;
  }

private:
  static constexpr int64_t kCreditOfLine = 256;

  int64_t credit_ = -1;
  int64_t creditOfStep_ = 0;
  const std::byte *run_ = nullptr;
  int64_t offset_ = 0;
  int64_t runBytes_ = 0;
  int64_t leadingBytes_ = 0;
  int64_t runs_ = 0;
};

/// out = alpha * a * b + beta * addend, for as many rows and vectors of columns as the registers hold. The factors
/// consist of words of 32 bits, and their depth and leading dimensions count those.
struct Tile {
  static constexpr int kRows = 6;
  static constexpr int kMaxVectors = 4;
  /// Words of depth between two steps of the lookaheads.
  static constexpr int kDepthOfStep = 4;

  const float *a = nullptr;
  int64_t aLeading = 0;
  const float *b = nullptr;
  int64_t bLeading = 0;
  int64_t depth = 0;
  Runs out{};
  /// With beta 0, it is not read.
  Runs addend{};
  float alpha = 1;
  float beta = 0;
  Lookahead ofA{};
  Lookahead ofB{};
};

struct TileKernels {
  using Multiply = void (*)(Tile &tile);
  /// Turns runs into rows of words, which zeros fill up to whole vectors.
  using Copy = void (*)(const Runs &source, float *target, int64_t leading);

  /// A word is one float32, or two consecutive terms in bfloat16.
  int64_t termsOfWord;
  int64_t lanes;
  /// Of a whole tile.
  int64_t columns;
  /// By whether `a` is transposed, and by the tile's vectors and rows, each less one.
  std::array<std::array<std::array<Multiply, Tile::kRows>, Tile::kMaxVectors>, 2> multiplies;
  /// For runs that hold the terms of one sum each.
  Copy copyAlong;
  /// For runs that hold one term of each sum.
  Copy copyAcross;
  /// As `copyAlong`, but each run becomes a column.
  Copy transpose;
  /// out = sums + beta * addend, rounded once. With beta 0, the addend is not read.
  void (*finish)(const float *sums, int64_t leading, float beta, const Runs &addend, const Runs &out);

  int64_t wordsOf(int64_t terms) const { return termsOfWord == 1 ? terms : (terms + 1) / 2; }
  /// Whether runs that each hold the terms of one sum are rows of words already.
  bool areWords(const Runs &runs) const {
    if (termsOfWord == 1)
      return !runs.isBFloat16;
    return (runs.length | runs.leading) % 2 == 0 && reinterpret_cast<uintptr_t>(runs.data) % sizeof(float) == 0;
  }
};

/// Each level that this processor has, from the best down: AVX-512, AVX2 and plain x86-64.
std::span<const TileKernels> availableTileKernels();
/// The fastest kernels for two factors. Some processors multiply pairs of bfloat16 as fast as one float32.
const TileKernels &findTileKernels(bool areBFloat16);

} // namespace fsdpc::cpu
