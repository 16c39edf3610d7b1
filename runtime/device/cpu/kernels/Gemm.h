#pragma once

#include <cstdint>

namespace fsdpc::cpu {

/// Rows, or if `isTransposed` columns, are contiguous and lie `leading` elements apart.
struct Matrix {
  float *data = nullptr;
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t leading = 0;
  bool isTransposed = false;

  Matrix transposed() const { return {data, columns, rows, leading, !isTransposed}; }
  /// For a matrix that is not transposed.
  float *row(int64_t index) const { return data + (index * leading); }
  Matrix rowRange(int64_t first, int64_t count) const { return {row(first), count, columns, leading}; }
};

/// c = alpha * a * b + beta * c, where no size is 0 and c is not transposed. With beta 0, c is not read.
using Gemm = void (*)(float alpha, Matrix a, Matrix b, float beta, Matrix c);

void oneDnnGemm(float alpha, Matrix a, Matrix b, float beta, Matrix c);
void atenGemm(float alpha, Matrix a, Matrix b, float beta, Matrix c);
/// For matrices in the cache, where `b` is not transposed. The library gets the columns that fill no vector.
void smallGemm(Gemm library, float alpha, Matrix a, Matrix b, float beta, Matrix c);

} // namespace fsdpc::cpu
