#pragma once

#include "passes/analysis/Indexing.h"

namespace fsdpc {

/// A partial sum of columns is worth its trip through memory if it stands for this many rows.
inline constexpr int64_t kMinRowsInSum = 4;

/// A call that a kernel can compute one element at a time, and where each element's inputs lie.
struct Fusible {
  enum class Kind : uint8_t {
    Elementwise,
    /// The sum, mean or maximum of a row.
    Reduction,
    /// The sums of a matrix's columns, as in the gradient of a bias. Only a GPU's kernels compute these.
    ColumnSum,
    /// Its operands lie side by side along `joinedAxis`, with zeros in any gaps.
    Join,
  };

  struct Operand {
    mlir::Value base;
    Polynomial offset;
    /// For each axis.
    Sizes strides;
    /// In a join: where it starts and ends.
    int64_t start = 0;
    int64_t end = 0;
  };

  static std::optional<Fusible> of(compute::CallOp call, const compute::Bounds &bounds, bool isGpu);

  bool reduces() const { return kind == Kind::Reduction || kind == Kind::ColumnSum; }

  compute::CallOp call;
  Kind kind = Kind::Elementwise;
  /// The result's dimensions in the order of its storage, merged wherever all operands allow it.
  Sizes axes;
  llvm::SmallVector<Operand, 2> operands;
  size_t joinedAxis = 0;
  /// The loops of a kernel for this call alone. The last runs along a row.
  Sizes loops;
};

} // namespace fsdpc
