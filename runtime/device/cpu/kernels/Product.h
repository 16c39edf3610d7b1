#pragma once

#include <cstddef>
#include <cstdint>

namespace fsdpc::cpu {

/// Runs of contiguous float32 or bfloat16 elements, which start `leading` elements apart.
struct Runs {
  std::byte *data = nullptr;
  int64_t count = 0;
  int64_t length = 0;
  int64_t leading = 0;
  bool isBFloat16 = false;

  int64_t elementBytes() const { return isBFloat16 ? 2 : 4; }
  float *floats() const { return reinterpret_cast<float *>(data); }
  Runs part(int64_t firstRun, int64_t runs, int64_t first, int64_t elements) const {
    return {data + (((firstRun * leading) + first) * elementBytes()), runs, elements, leading, isBFloat16};
  }
};

/// A matrix whose rows, or if `isTransposed` whose columns, are the runs.
struct Factor {
  Runs runs;
  bool isTransposed = false;

  int64_t rows() const { return isTransposed ? runs.length : runs.count; }
  int64_t columns() const { return isTransposed ? runs.count : runs.length; }
  Factor part(int64_t row, int64_t rowCount, int64_t column, int64_t columnCount) const {
    return {isTransposed ? runs.part(column, columnCount, row, rowCount)
                         : runs.part(row, rowCount, column, columnCount),
            isTransposed};
  }
};

/// out = alpha * a * b + beta * addend, where no size is 0. The addend may be `out`, and is not read with beta 0.
struct Product {
  Factor a;
  Factor b;
  Runs out;
  Runs addend;
  float alpha = 1;
  float beta = 0;

  int64_t depth() const { return a.columns(); }
  Product part(int64_t row, int64_t rows, int64_t column, int64_t columns) const {
    return {a.part(row, rows, 0, depth()),
            b.part(0, depth(), column, columns),
            out.part(row, rows, column, columns),
            beta != 0 ? addend.part(row, rows, column, columns) : Runs(),
            alpha,
            beta};
  }
};

} // namespace fsdpc::cpu
