#pragma once

#include "dialects/compute/Compute.h"

#include <optional>

#include "llvm/ADT/BitVector.h"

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
  /// The bounds of a module, with each dimension that has a typical size ending there.
  static Bounds typicalOf(mlir::ModuleOp module);

  struct Interval {
    int64_t low = 0;
    int64_t high = 0;
  };
  /// The computed dimensions in an op's types and attributes, apart from those that it binds.
  llvm::SmallVector<unsigned> findComputedIn(mlir::Operation *op) const;
  bool isComputed(size_t dim) const { return dim < computed.size() && computed[dim]; }
  /// Whether a size depends on a dimension that is computed, or on one that is derived.
  bool isComputed(mlir::AffineExpr size) const { return dependsOn(size, computed); }
  bool isDerived(mlir::AffineExpr size) const { return dependsOn(size, derived); }

  size_t countDims() const { return dims.size(); }
  void addDim(Interval range) { dims.push_back(range); }
  std::optional<Interval> getInterval(mlir::AffineExpr size) const;

private:
  static bool dependsOn(mlir::AffineExpr size, const llvm::BitVector &some);

  llvm::SmallVector<Interval> dims;
  llvm::BitVector computed;
  llvm::BitVector derived;
};

} // namespace fsdpc::compute
