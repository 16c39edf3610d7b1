#include "passes/analysis/Liveness.h"

#include "dialects/compute/Bounds.h"
#include "passes/analysis/Aliases.h"

using namespace mlir;

namespace fsdpc {
namespace {

constexpr StringLiteral kOffsets = "offsets";

/// The tensors that an op provides storage for. A collective's appear at its wait.
ValueRange getProvided(Operation *op) {
  if (isa<compute::CallOp, fsdp::GradientBufferOp, fsdp::TotalsOp, fsdp::GradientSquaresOp, fsdp::OptimizerStepOp,
          fsdp::ScratchOp>(op))
    return op->getResults();
  // Its sums are as large as its buffers.
  if (auto reduce = dyn_cast<fsdp::ReduceScatterOp>(op); reduce && reduce.getOnce())
    return reduce.getBuffers();
  auto wait = isa<fsdp::Collective>(op) ? getWait(op) : fsdp::WaitOp();
  return wait ? ValueRange(wait.getValues()) : ValueRange();
}

bool isOnce(Operation *op) {
  auto gather = dyn_cast<fsdp::AllGatherOp>(op);
  auto reduce = dyn_cast<fsdp::ReduceScatterOp>(op);
  return gather ? gather.getOnce() : reduce && reduce.getOnce();
}

} // namespace

unsigned countSlots(Operation *op) { return getProvided(op).size(); }

SmallVector<Buffer, 0> findBuffers(fsdp::FuncOp function) {
  const compute::Bounds bounds = function.getBounds();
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
      bufferOf.try_emplace(tensor, buffers.size());
      const int64_t bytes = bounds.getMaxBytes(compute::typeOf(tensor)).value_or(0);
      const planner::Lifetime always{bytes, 0, positions.size(), true};
      buffers.push_back(
          {isOnce(&op) ? always : planner::Lifetime{bytes, positions[&op], end}, &op, static_cast<unsigned>(slot)});
    }
    if (isView(&op))
      continue;
    op.walk([&](Operation *user) {
      for (const Value operand : user->getOperands())
        if (auto found = bufferOf.find(getStorage(operand)); found != bufferOf.end())
          buffers[found->second].last = std::max(buffers[found->second].last, end);
    });
  }
  llvm::stable_sort(buffers, [](const Buffer &a, const Buffer &b) { return a.first < b.first; });
  return buffers;
}

planner::Placement placeBuffers(ArrayRef<Buffer> buffers) {
  return planner::place(std::vector<planner::Lifetime>(buffers.begin(), buffers.end()));
}

int64_t findCalleeBytes(fsdp::FuncOp function, const llvm::StringMap<int64_t> &arenaBytes) {
  int64_t bytes = 0;
  for (auto invoke : function.getOps<fsdp::InvokeOp>())
    bytes = std::max(bytes, arenaBytes.lookup(invoke.getCallee()));
  return bytes;
}

int64_t findKeptBytes(ModuleOp module) {
  int64_t end = 0;
  for (auto function : module.getOps<fsdp::FuncOp>())
    if (llvm::any_of(*function.getBody(), [](Operation &op) { return isOnce(&op); }))
      for (const Buffer &buffer : findBuffers(function))
        end = std::max(end, buffer.isKept ? planner::aligned(getOffset(buffer.owner, buffer.slot) + buffer.bytes) : 0);
  return end;
}

int64_t getOffset(Operation *owner, unsigned slot) {
  auto offsets = owner->getAttrOfType<DenseI64ArrayAttr>(kOffsets);
  return offsets && slot < offsets.size() ? offsets[slot] : -1;
}

void setOffsets(Operation *owner, ArrayRef<int64_t> offsets) {
  owner->setAttr(kOffsets, DenseI64ArrayAttr::get(owner->getContext(), offsets));
}

} // namespace fsdpc
