// Checks of what lies off the device.

#include "passes/analysis/Aliases.h"
#include "passes/verify/Checks.h"

using namespace mlir;

namespace fsdpc {
namespace {

LogicalResult verifyCopy(fsdp::CopyOp copy, const Spaces &spaces, DenseMap<Operation *, fsdp::Modes> &filled) {
  for (auto [source, target] : llvm::zip_equal(copy.getSources(), copy.getTargets())) {
    if (spaces.isOffloaded(source) && spaces.isOffloaded(target))
      return copy.emitOpError("copies between two tensors that are both off the device");
    if (spaces.isOffloaded(target) &&
        (copy.getAddingModes() != fsdp::Modes::None ||
         compute::typeOf(source).getElementType() != compute::typeOf(target).getElementType()))
      return copy.emitOpError("can neither add nor cast into the ") << stringifySpace(spaces.of(target));
    if (auto spill = findSpill(source); spill && !bitEnumContainsAll(filled.lookup(spill), copy.getModes()))
      return withNote(copy.emitOpError("reads a buffer in the ")
                          << stringifySpace(spill.getSpace()) << " that no copy has filled",
                      spill, "the buffer is here");
    if (auto spill = findSpill(target); spill && spill == target.getDefiningOp())
      filled[spill] = filled.lookup(spill) | copy.getModes();
  }
  return success();
}

/// A reduction that only ever updates names its gradient shards, and writes none.
bool onlyNames(const OpOperand &use) {
  auto reduce = dyn_cast<fsdp::ReduceScatterOp>(use.getOwner());
  return reduce && reduce.getUpdating() && reduce.getModes() == fsdp::Modes::Early &&
         llvm::is_contained(reduce.getTargets(), use.get());
}

} // namespace

LogicalResult verifySpaces(fsdp::FuncOp function, const Spaces &spaces) {
  // By a buffer off the device: the modes in which it has been filled.
  DenseMap<Operation *, fsdp::Modes> filled;
  for (Operation &op : *function.getBody()) {
    if (auto copy = dyn_cast<fsdp::CopyOp>(op)) {
      if (failed(verifyCopy(copy, spaces, filled)))
        return failure();
    } else if (auto buffer = dyn_cast<fsdp::GradientBufferOp>(op)) {
      if (buffer.getInShard() && !spaces.mayLieInShard(buffer))
        return buffer.emitOpError("lies in its shard, so a step's first micro-batch may only copy it there, whole");
    } else if (!isView(&op) && !isa<fsdp::EmitOp>(op)) {
      for (const OpOperand &use : op.getOpOperands())
        if (spaces.isOffloaded(use.get()) && !onlyNames(use))
          return op.emitOpError("takes a tensor in the ")
                 << stringifySpace(spaces.of(use.get())) << ", which only a copy can reach";
    }
  }
  return success();
}

} // namespace fsdpc
