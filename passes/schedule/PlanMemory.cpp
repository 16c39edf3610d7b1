#include "passes/Passes.h"
#include "passes/analysis/Liveness.h"

using namespace mlir;

namespace fsdpc {

#define GEN_PASS_DEF_PLANMEMORY
#include "passes/Passes.h.inc"

namespace {

/// Returns where the function's buffers in the space end.
int64_t place(fsdp::FuncOp function, fsdp::Space space) {
  const SmallVector<Buffer, 0> buffers = findBuffers(function, space);
  const planner::Placement placement = placeBuffers(buffers);
  DenseMap<Operation *, SmallVector<int64_t, 2>> offsets;
  for (auto [buffer, offset] : llvm::zip_equal(buffers, placement.offsets))
    offsets.try_emplace(buffer.owner, countSlots(buffer.owner), -1).first->second[buffer.slot] = offset;
  for (auto &[owner, ofOwner] : offsets)
    setOffsets(owner, ofOwner);
  return placement.arenaBytes;
}

void plan(fsdp::FuncOp function, llvm::StringMap<int64_t> &arenaBytes) {
  if (!function.getOps<fsdp::ScratchOp>().empty())
    for (const fsdp::Space space : {fsdp::Space::Host, fsdp::Space::Disk})
      place(function, space);
  const int64_t top = place(function, fsdp::Space::Device);
  for (auto invoke : function.getOps<fsdp::InvokeOp>())
    invoke.setArenaOffset(top);
  function.setArenaBytes(arenaBytes[function.getName()] = top + findCalleeBytes(function, arenaBytes));
}

struct PlanMemoryPass : impl::PlanMemoryBase<PlanMemoryPass> {
  void runOnOperation() override {
    llvm::StringMap<int64_t> arenaBytes;
    for (auto function : getOperation().getOps<fsdp::FuncOp>())
      plan(function, arenaBytes);
  }
};

} // namespace
} // namespace fsdpc
