#pragma once

#include "passes/analysis/Indexing.h"

namespace fsdpc {

/// Evaluates tensors of integers and Booleans that are computed from positions alone, as functions
/// of their indices. A Boolean is true where its function is not negative.
class Masks {
public:
  explicit Masks(const compute::Bounds &bounds) : bounds(bounds) {}

  /// Of a Boolean mask of [batch, heads, queries, keys]. Both are true only if that holds at every size.
  bool isCausal(mlir::Value mask);
  bool hidesNothing(mlir::Value mask);

private:
  /// A tensor's elements over `loops`, to which it is broadcast.
  std::optional<Linear> read(mlir::Value tensor, llvm::ArrayRef<Polynomial> loops);
  std::optional<Linear> readAt(mlir::Value tensor, llvm::ArrayRef<Linear> indices, llvm::ArrayRef<Polynomial> loops);
  std::optional<Linear> evaluate(compute::CallOp call);
  std::optional<Linear> evaluateCat(compute::CallOp call);
  std::optional<Linear> evaluateIndex(compute::CallOp call);
  std::optional<Linear> evaluatePair(compute::CallOp call, llvm::StringRef name);

  const compute::Bounds &bounds;
  llvm::DenseMap<mlir::Operation *, std::optional<Linear>> known;
};

} // namespace fsdpc
