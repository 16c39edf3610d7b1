#pragma once

#include "passes/partition/Loops.h"

namespace fsdpc::partition {

/// On a call: `{over = "tensor", loop = "columns", extent = ..., inner = ...}`, and `folded` if it is.
inline constexpr llvm::StringLiteral kSplitAttribute = "fsdp.split";

/// Which of a call's loops is split, and how.
struct Choice {
  Loop loop;
  Cut cut;

  /// The sharding of the call's result of this number.
  Sharding shardingOf(compute::CallOp call, size_t result) const;
};

/// The loops of a function's calls.
///
/// A mixture of experts sorts its tokens, which is no loop. Yet if the sorted order is only used to group the tokens
/// and is then undone, each rank may as well sort its own. The calls of such a *routing* have one loop, and are split
/// all together or not at all.
class FunctionLoops {
public:
  FunctionLoops(fsdp::FuncOp function, const compute::Bounds &bounds);

  llvm::ArrayRef<Loop> of(mlir::Operation *op) const;
  /// The call's loop of this name, or null.
  const Loop *find(mlir::Operation *op, llvm::StringRef name) const;
  /// The calls of the routing that this one belongs to, if any.
  llvm::ArrayRef<compute::CallOp> routingOf(mlir::Operation *op) const;

private:
  void addRouting(compute::CallOp sort, const compute::Bounds &bounds);

  llvm::DenseMap<mlir::Operation *, llvm::SmallVector<Loop, 4>> loops;
  std::vector<llvm::SmallVector<compute::CallOp>> routings;
  llvm::DenseMap<mlir::Operation *, size_t> routingNumbers;
};

} // namespace fsdpc::partition
