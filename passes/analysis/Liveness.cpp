#include "passes/analysis/Liveness.h"

#include "dialects/compute/Bounds.h"
#include "passes/analysis/Aliases.h"

using namespace mlir;

namespace fsdpc {
namespace {

constexpr StringLiteral kOffsets = "offsets";

/// The tensors that an op provides storage for. A collective's appear at its wait.
ValueRange getProvided(Operation *op) {
  if (isa<compute::CallOp, fsdp::GradientBufferOp, fsdp::TotalsOp, fsdp::GradientSquaresOp, fsdp::OptimizerStepOp>(op))
    return op->getResults();
  auto wait = isa<fsdp::Collective>(op) ? getWait(op) : fsdp::WaitOp();
  return wait ? ValueRange(wait.getValues()) : ValueRange();
}

} // namespace

unsigned countSlots(Operation *op) { return getProvided(op).size(); }

SmallVector<Buffer, 0> findBuffers(fsdp::FuncOp function) {
  const compute::Bounds bounds(function->getParentOfType<ModuleOp>());
  DenseMap<Operation *, int64_t> positions;
  for (auto [position, op] : llvm::enumerate(*function.getBody()))
    positions[&op] = static_cast<int64_t>(position);

  SmallVector<Buffer, 0> buffers;
  DenseMap<Value, size_t> bufferOf;
  for (Operation &op : *function.getBody()) {
    auto wait = isa<fsdp::Collective>(op) ? getWait(&op) : fsdp::WaitOp();
    const int64_t end = positions.lookup(wait ? wait : &op);
    for (auto [slot, tensor] : llvm::enumerate(getProvided(&op))) {
      if (getStorage(tensor) != tensor)
        continue;
      bufferOf[tensor] = buffers.size();
      const int64_t bytes = bounds.getMaxBytes(compute::typeOf(tensor)).value_or(0);
      buffers.push_back({tensor, &op, static_cast<unsigned>(slot), bytes, positions[&op], end});
    }
    if (isView(&op))
      continue;
    op.walk([&](Operation *user) {
      for (const Value operand : user->getOperands())
        if (auto found = bufferOf.find(getStorage(operand)); found != bufferOf.end())
          buffers[found->second].last = std::max(buffers[found->second].last, end);
    });
  }
  return buffers;
}

int64_t getOffset(Operation *owner, unsigned slot) {
  auto offsets = owner->getAttrOfType<DenseI64ArrayAttr>(kOffsets);
  return offsets && slot < offsets.size() ? offsets[slot] : -1;
}

void setOffsets(Operation *owner, ArrayRef<int64_t> offsets) {
  owner->setAttr(kOffsets, DenseI64ArrayAttr::get(owner->getContext(), offsets));
}

} // namespace fsdpc
