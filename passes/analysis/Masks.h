#pragma once

#include "dialects/compute/NamedCalls.h"
#include "passes/analysis/Indexing.h"

namespace fsdpc {

/// The value of an argument that is an integer, which may depend on the batch.
std::optional<Polynomial> polynomialOf(mlir::Attribute argument);

/// Evaluates tensors of integers and Booleans that are computed from positions alone, as functions
/// of their indices. A Boolean is true where its function is not negative.
class Masks {
public:
  explicit Masks(const compute::Bounds &bounds) : bounds(bounds) {}

  /// A tensor's elements at these indices, which are functions of the counters of `loops`.
  std::optional<Linear> readAt(mlir::Value tensor, llvm::ArrayRef<Linear> indices, llvm::ArrayRef<Polynomial> loops);

private:
  /// A tensor's elements over `loops`, to which it is broadcast.
  std::optional<Linear> read(mlir::Value tensor, llvm::ArrayRef<Polynomial> loops);
  std::optional<Linear> evaluate(compute::CallOp call);
  std::optional<Linear> evaluateCat(compute::CatOp call);
  std::optional<Linear> evaluateIndex(compute::IndexOp call);
  std::optional<Linear> evaluateBinary(compute::BinaryOp call);

  const compute::Bounds &bounds;
  llvm::DenseMap<mlir::Operation *, std::optional<Linear>> known;
};

} // namespace fsdpc
