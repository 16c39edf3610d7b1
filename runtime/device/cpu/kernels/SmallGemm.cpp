// Multiplies matrices that are in the cache already. A library would first copy both into its own
// layout, which at attention's sizes costs as much as the matmul.

#include "runtime/device/cpu/kernels/Gemm.h"

namespace fsdpc::cpu {
namespace {

constexpr int kTileRows = 6;

template <int kLanes> struct Lanes;
template <> struct Lanes<8> {
  using Type [[gnu::vector_size(32), gnu::aligned(4), gnu::may_alias]] = float;
};
template <> struct Lanes<16> {
  using Type [[gnu::vector_size(64), gnu::aligned(4), gnu::may_alias]] = float;
};

/// A tile of the result stays in registers: `kRows` by `kVectors` vectors of `kLanes` floats.
template <int kLanes, int kVectors, int kRows>
[[gnu::always_inline]] inline void multiplyTile(float alpha, const Matrix &a, const Matrix &b, float beta,
                                                const Matrix &c, int64_t row, int64_t column) {
  using Vector = typename Lanes<kLanes>::Type;
  const int64_t rowStride = a.isTransposed ? 1 : a.leading;
  const int64_t depthStride = a.isTransposed ? a.leading : 1;
  const float *left = a.data + (row * rowStride);
  const float *right = b.data + column;
  Vector sums[kRows][kVectors] = {};
  for (int64_t depth = a.columns; depth > 0; --depth, left += depthStride, right += b.leading) {
#pragma GCC unroll 8
    for (int i = 0; i < kRows; ++i)
#pragma GCC unroll 8
      for (int j = 0; j < kVectors; ++j)
        sums[i][j] += left[i * rowStride] * *reinterpret_cast<const Vector *>(right + (j * kLanes));
  }
#pragma GCC unroll 8
  for (int i = 0; i < kRows; ++i) {
#pragma GCC unroll 8
    for (int j = 0; j < kVectors; ++j) {
      float *target = c.row(row + i) + column + (j * kLanes);
      const Vector product = alpha * sums[i][j];
      *reinterpret_cast<Vector *>(target) =
          beta == 0 ? product : product + (beta * *reinterpret_cast<Vector *>(target));
    }
  }
}

/// From `column` on, as far as whole tiles reach. Returns where they end.
template <int kLanes, int kVectors>
[[gnu::always_inline]] inline int64_t multiplyColumns(float alpha, Matrix a, Matrix b, float beta, Matrix c,
                                                      int64_t column) {
  for (; column + (kLanes * kVectors) <= c.columns; column += kLanes * kVectors) {
    int64_t row = 0;
    for (; row + kTileRows <= c.rows; row += kTileRows)
      multiplyTile<kLanes, kVectors, kTileRows>(alpha, a, b, beta, c, row, column);
    for (; row + 2 <= c.rows; row += 2)
      multiplyTile<kLanes, kVectors, 2>(alpha, a, b, beta, c, row, column);
    if (row < c.rows)
      multiplyTile<kLanes, kVectors, 1>(alpha, a, b, beta, c, row, column);
  }
  return column;
}

[[gnu::target("arch=x86-64-v4")]] int64_t withAvx512(float alpha, Matrix a, Matrix b, float beta, Matrix c) {
  return multiplyColumns<16, 1>(
      alpha, a, b, beta, c,
      multiplyColumns<16, 2>(alpha, a, b, beta, c, multiplyColumns<16, 4>(alpha, a, b, beta, c, 0)));
}

[[gnu::target("arch=x86-64-v3")]] int64_t withAvx2(float alpha, Matrix a, Matrix b, float beta, Matrix c) {
  return multiplyColumns<8, 1>(alpha, a, b, beta, c, multiplyColumns<8, 2>(alpha, a, b, beta, c, 0));
}

} // namespace

void smallGemm(Gemm library, float alpha, Matrix a, Matrix b, float beta, Matrix c) {
  int64_t done = 0;
  if (__builtin_cpu_supports("x86-64-v4") != 0)
    done = withAvx512(alpha, a, b, beta, c);
  else if (__builtin_cpu_supports("x86-64-v3") != 0)
    done = withAvx2(alpha, a, b, beta, c);
  if (done < c.columns)
    library(alpha, a, {b.data + done, b.rows, b.columns - done, b.leading}, beta,
            {c.data + done, c.rows, c.columns - done, c.leading});
}

} // namespace fsdpc::cpu
