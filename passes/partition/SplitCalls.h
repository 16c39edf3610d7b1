#pragma once

// The calls whose part is more than the same call on smaller tensors.

#include "passes/partition/FunctionLoops.h"
#include "passes/partition/Resharder.h"

namespace fsdpc::partition {

/// Has a random call draw other numbers for each value of `index`, which lies below `count`.
void drawApart(compute::CallOp call, const Polynomial &index, int64_t count);

/// Splits attention's queries. Each rank gathers the keys and the values, and attends once for each of its runs of
/// queries.
class KeyPassing {
public:
  explicit KeyPassing(Resharder &resharder) : resharder(resharder) {}
  /// Backward must follow its forward.
  mlir::LogicalResult split(compute::AnyAttentionOp attention, const Choice &choice);

private:
  compute::AnyAttentionOp attendForRun(compute::AnyAttentionOp attention, const Choice &choice, size_t run);

  Resharder &resharder;
  /// By the old forward: the new one of each run.
  llvm::DenseMap<mlir::Operation *, llvm::SmallVector<compute::CallOp, 2>> forwards;
};

/// Splits the rows of an embedding's table, those of its gradient, or the classes of a fused loss.
void splitVocabulary(compute::CallOp call, const Choice &choice, Resharder &resharder);

} // namespace fsdpc::partition
