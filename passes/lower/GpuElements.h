#pragma once

#include "passes/lower/KernelBuilder.h"

namespace fsdpc {

/// Emits what one thread of a GPU does for some adjacent columns of a `linalg.generic`.
///
/// A value that is the same in all those columns stays a scalar, and the others are vectors.
class GpuElements : public KernelBuilder {
public:
  struct Tile {
    GenericOp op;
    /// For each of the op's loops. The last is the first column.
    llvm::SmallVector<Value> counters;
    int64_t lanes = 1;
    /// Whether the columns exist; null if they always do. Where they do not, the counters name others that do.
    Value exists = nullptr;
    /// The elements of the op's inputs, by its block's arguments.
    llvm::DenseMap<Value, Value> inputs = llvm::DenseMap<Value, Value>();
  };

  using KernelBuilder::KernelBuilder;

  /// Fills in the inputs that are in memory.
  void load(Tile &tile);
  /// Computes and stores the results that have an element in each column.
  void storeResults(const Tile &tile);
  /// Combines the tile's elements with a row's total, which is a scalar.
  Value addToRow(const Tile &tile, Value total);
  /// Adds each of the tile's elements to its column's sum.
  Value addToColumns(const Tile &tile, Value sums);
  void store(const Tile &tile, mlir::OpOperand &output, Value value);

  Value combine(GenericOp reduction, Value a, Value b);
  Value splat(Value value, int64_t lanes);
  /// A null condition always holds.
  void when(Value condition, llvm::function_ref<void()> body);

protected:
  using Values = llvm::DenseMap<Value, Value>;

  Value evaluate(mlir::Operation &scalar, const Values &values, int64_t lanes);
  void markAsKernel(mlir::LLVM::LLVMFuncOp function, int64_t threads);
  /// Puts each warp's value, which all its threads hold, into new shared memory, and waits for the whole block.
  /// Returns that memory's address. `name` must be unique in the kernel.
  Value shareAmongWarps(Value own, Value thread, int64_t warps, const llvm::Twine &name);
  Value loadSlot(Value slots, mlir::Type dtype, int64_t warp);

private:
  /// For a reduction, this leaves out the last op, which combines the element with the total.
  Values evaluate(const Tile &tile);
  Value computeInBf16(mlir::Operation &scalar, const Values &values, int64_t lanes);
  Value widenBf16(Value value);
  Value apply(mlir::Operation &scalar, llvm::SmallVector<Value> operands, mlir::Type dtype, int64_t lanes);
  /// `select` gives the part of a value that is added to `sum`.
  Value accumulate(GenericOp op, const Values &values, Value sum, llvm::function_ref<Value(Value)> select);
  unsigned alignmentOf(mlir::OpOperand &operand, int64_t lanes);
};

} // namespace fsdpc
