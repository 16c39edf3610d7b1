#pragma once

#include "dialects/compute/NamedCalls.h"
#include "passes/analysis/Indexing.h"

namespace fsdpc {

/// Evaluates tensors of integers and Booleans that are computed from positions alone, as functions
/// of their indices. A Boolean is true where its function is not negative.
class Masks {
public:
  explicit Masks(const compute::Bounds &bounds) : bounds(bounds) {}

  /// `mask` is Boolean, and [batch, heads, queries, keys]. Each answer is true only if it holds at every size.
  bool isCausal(mlir::Value mask);
  bool hidesNothing(mlir::Value mask);

private:
  /// A tensor's elements over `loops`, to which it is broadcast.
  std::optional<Linear> read(mlir::Value tensor, llvm::ArrayRef<Polynomial> loops);
  std::optional<Linear> readAt(mlir::Value tensor, llvm::ArrayRef<Linear> indices, llvm::ArrayRef<Polynomial> loops);
  std::optional<Linear> evaluate(compute::CallOp call);
  std::optional<Linear> evaluateCat(compute::CatOp call);
  std::optional<Linear> evaluateIndex(compute::IndexOp call);
  std::optional<Linear> evaluateBinary(compute::BinaryOp call);

  const compute::Bounds &bounds;
  llvm::DenseMap<mlir::Operation *, std::optional<Linear>> known;
};

} // namespace fsdpc
