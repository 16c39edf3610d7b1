// Checks of where tensors lie, and of what overwrites them.

#include "passes/analysis/Aliases.h"
#include "passes/analysis/Liveness.h"
#include "passes/verify/Checks.h"

#include <map>

using namespace mlir;

namespace fsdpc {
namespace {

LogicalResult verifyDisjoint(ArrayRef<Buffer> buffers, int64_t arenaBytes) {
  // By offset. Live buffers are disjoint, so a new one can only meet its two neighbours.
  std::map<int64_t, const Buffer *> live;
  std::multimap<int64_t, int64_t> offsetsByLastUse;
  for (const Buffer &buffer : buffers) {
    const int64_t offset = getOffset(buffer.owner, buffer.slot);
    if (offset < 0 || offset > arenaBytes - buffer.bytes)
      return buffer.owner->emitOpError("needs ")
             << buffer.bytes << " bytes at " << offset << ", outside the arena of " << arenaBytes;
    for (; !offsetsByLastUse.empty() && offsetsByLastUse.begin()->first < buffer.first;
         offsetsByLastUse.erase(offsetsByLastUse.begin()))
      live.erase(offsetsByLastUse.begin()->second);
    if (buffer.bytes == 0)
      continue;
    if (auto after = live.lower_bound(offset + buffer.bytes); after != live.begin()) {
      const auto [otherOffset, other] = *std::prev(after);
      if (otherOffset + other->bytes > offset)
        return withNote(buffer.owner->emitOpError("takes bytes ")
                            << offset << " to " << offset + buffer.bytes << ", which overlap the live buffer at "
                            << otherOffset << " to " << otherOffset + other->bytes,
                        other->owner, "that buffer starts here");
    }
    live[offset] = &buffer;
    offsetsByLastUse.emplace(buffer.last, offset);
  }
  return success();
}

} // namespace

LogicalResult verifyPlacement(fsdp::FuncOp function) {
  if (!function.getArenaBytesAttr())
    return function.emitOpError("has no arena; run --fsdp-plan-memory first");
  const int64_t arenaBytes = function.getArenaBytesAttr().getInt();
  const auto module = function->getParentOfType<ModuleOp>();
  if (auto budget = fsdp::findDeclaration<fsdp::BudgetOp>(module)) {
    const int64_t available = budget.getBytesAttr().getInt() - budget.getFixedBytesAttr().getInt();
    if (arenaBytes + budget.getWorkspaceBytesAttr().getInt() > available)
      return function.emitOpError("has an arena of ")
             << arenaBytes << " bytes, but the budget leaves " << available - budget.getWorkspaceBytesAttr().getInt();
  }
  if (!function.getOps<fsdp::ScratchOp>().empty())
    for (const fsdp::Space space : {fsdp::Space::Host, fsdp::Space::Disk})
      if (failed(verifyDisjoint(findBuffers(function, space), findSpilledBytes(module, space))))
        return failure();
  return verifyDisjoint(findBuffers(function), arenaBytes);
}

LogicalResult verifyFrames(fsdp::FuncOp function, llvm::StringMap<int64_t> &arenaBytes) {
  const int64_t own = arenaBytes[function.getName()] = function.getArenaBytesAttr().getInt();
  int64_t top = 0;
  if (!function.getOps<fsdp::InvokeOp>().empty())
    for (const Buffer &buffer : findBuffers(function))
      top = std::max(top, getOffset(buffer.owner, buffer.slot) + buffer.bytes);
  for (auto invoke : function.getOps<fsdp::InvokeOp>()) {
    const int64_t offset = invoke.getArenaOffsetAttr() ? invoke.getArenaOffsetAttr().getInt() : -1;
    if (const int64_t bytes = arenaBytes.lookup(invoke.getCallee()); offset < top || offset > own - bytes)
      return invoke.emitOpError("needs ")
             << bytes << " bytes at " << offset << ", but only those from " << top << " to " << own << " are free";
  }
  return success();
}

LogicalResult verifyOverwrites(fsdp::FuncOp function) {
  for (auto call : function.getOps<compute::CallOp>()) {
    for (const Value old : llvm::map_range(call.getDestinations(), skipViews)) {
      if (Operation *last = getConsumers(old).back()->getOwner(); old.getDefiningOp<compute::CallOp>() && last != call)
        return withNote(last->emitOpError("reads a tensor that has been overwritten"), call, "overwritten here");
    }
  }
  return success();
}

} // namespace fsdpc
