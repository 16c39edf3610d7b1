#pragma once

#include "passes/partition/FunctionLoops.h"

namespace fsdpc::partition {

using Choices = llvm::DenseMap<mlir::Operation *, Choice>;

/// Finds the sequence in a function's tensors and calls. It starts from attention's queries and keys, then from
/// dimension 1 of the batch and, for what has no sequence, from the samples. Each spreads along the calls' loops,
/// forwards and backwards, and a tensor keeps the first that reaches it.
class Tokens {
public:
  Tokens(fsdp::FuncOp function, const FunctionLoops &loops, const compute::Bounds &bounds, int64_t ranks,
         bool isFolded);

  /// Whether a tensor's storage has tokens, as an activation does and a weight does not.
  bool areIn(mlir::Value tensor) const { return cuts.contains(Strided(tensor).base); }
  /// Whether a tensor depends on a parameter, or on real numbers from the caller. The rest is bookkeeping, such as
  /// masks, positions and shifted labels, which each rank computes whole.
  bool isLearned(mlir::Value tensor) const { return learned.contains(tensor); }
  /// The split of a call's loop over the tokens, or null.
  const Choice *findChoice(mlir::Operation *op) const;

private:
  void seed(mlir::Value tensor, size_t dim);
  void spread();
  /// Returns whether the tensors at these ports have shown the call its tokens.
  bool visit(compute::CallOp call, llvm::ArrayRef<size_t> ports);
  void choose(compute::CallOp call, const Choice &choice);

  fsdp::FuncOp function;
  const FunctionLoops &loops;
  const compute::Bounds &bounds;
  int64_t ranks;
  bool isFolded;
  llvm::DenseSet<mlir::Value> learned;
  llvm::DenseSet<mlir::Value> activations;
  llvm::DenseMap<mlir::Value, Cut> cuts;
  Choices choices;
};

} // namespace fsdpc::partition
