#pragma once

#include "dialects/compute/Compute.h"

#include <optional>

namespace fsdpc::compute {

/// What a module's `compute.dim` ops say about its sizes.
class Bounds {
public:
  /// These bounds have no dimensions, so only constant sizes are bounded.
  Bounds() = default;
  explicit Bounds(mlir::ModuleOp module);

  /// The maximum bytes from a tensor's first element to its last, over all batches. Empty if the type
  /// uses an undeclared dimension, may divide by zero or overflows.
  std::optional<int64_t> getMaxBytes(TensorType type) const;

  /// The same bounds, with every dimension held at its largest size.
  Bounds atLargestBatch() const;

  struct Interval {
    int64_t low = 0;
    int64_t high = 0;
  };
  /// The computed dimensions in an op's types and attributes, apart from those that it binds.
  llvm::SmallVector<unsigned> findComputedIn(mlir::Operation *op) const;
  bool isComputed(size_t dim) const { return dim >= firstComputed && dim < firstComputed + computedCount; }

  size_t countDims() const { return dims.size(); }
  void addDim(Interval range) { dims.push_back(range); }
  std::optional<Interval> getInterval(mlir::AffineExpr size) const;

private:
  llvm::SmallVector<Interval> dims;
  size_t firstComputed = 0;
  size_t computedCount = 0;
};

} // namespace fsdpc::compute
