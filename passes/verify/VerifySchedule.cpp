#include "passes/Passes.h"
#include "passes/analysis/Aliases.h"
#include "passes/analysis/Layout.h"
#include "passes/analysis/Liveness.h"
#include "passes/analysis/Rules.h"
#include "passes/verify/VerifyUpdate.h"
#include "llvm/ADT/MapVector.h"

#include <map>

using namespace mlir;

namespace fsdpc {

#define GEN_PASS_DEF_VERIFYSCHEDULE
#include "passes/Passes.h.inc"

namespace {

/// Adds a note to an error, and fails.
LogicalResult withNote(InFlightDiagnostic error, Operation *related, StringRef note) {
  error.attachNote(related->getLoc()) << note;
  return error;
}

/// Ranks differ only in their data. So they issue the same collectives, unless data decides whether
/// one runs or how large it is.
LogicalResult verifyUniform(fsdp::FuncOp function) {
  const WalkResult result = function.getBody()->walk([&](Operation *op) -> WalkResult {
    if (isa<fsdp::Collective, fsdp::WaitOp>(op) && op->getParentOp() != function)
      return withNote(op->emitOpError("is under control flow, so the order of collectives could differ between ranks"),
                      op->getParentOp(), "ranks may take different paths here");
    if (auto reduce = dyn_cast<fsdp::AllReduceOp>(op); reduce && !reduce.getValue().getType().isStatic())
      return LogicalResult(op->emitOpError("has a size that depends on the batch, so it could differ between ranks"));
    if (isa<fsdp::Collective>(op) && !getWait(op))
      return LogicalResult(op->emitOpError("must be waited for exactly once"));
    return WalkResult::advance();
  });
  return failure(result.wasInterrupted());
}

/// Gathers share one communicator, and reductions another.
bool sharesCommunicator(Operation *a, Operation *b) {
  const auto isGather =
      llvm::IsaPred<fsdp::AllGatherOp, fsdp::AllGatherResidentOp, fsdp::StateGatherOp, fsdp::GatherOp, fsdp::ScatterOp>;
  return isGather(a) == isGather(b);
}

LogicalResult verifyBeside(Operation *op, fsdp::Collective inFlight) {
  if (auto other = dyn_cast<fsdp::Collective>(op);
      other && sharesCommunicator(op, inFlight) && other.getStream() != inFlight.getStream())
    return withNote(op->emitOpError("races a collective on another stream for their communicator, so their order "
                                    "could differ between ranks"),
                    inFlight, "this one is still in flight");
  for (const Value operand : op->getOperands())
    for (const Value held : inFlight->getOperands())
      if (getStorage(operand) == getStorage(held))
        return withNote(op->emitOpError("touches a collective's buffer before its wait"), inFlight,
                        "the collective starts here");
  if (isa<fsdp::AllGatherResidentOp>(inFlight) && llvm::any_of(op->getOperands(), [](Value operand) {
        return getStorage(operand).getDefiningOp<fsdp::ResidentOp>() != nullptr;
      }))
    return withNote(op->emitOpError("reads resident weights before their gather's wait"), inFlight,
                    "the collective starts here");
  auto read =
      isa<fsdp::OptimizerStepOp, fsdp::GradientSquaresOp>(op) ? op->getAttrOfType<ArrayAttr>("segments") : nullptr;
  auto segments = inFlight->getAttrOfType<ArrayAttr>("segments");
  if (read && segments)
    for (const Attribute segment : segments)
      if (llvm::is_contained(read, segment))
        return withNote(op->emitOpError("reads the shard of ") << segment << " before its collective's wait", inFlight,
                        "the collective starts here");
  return success();
}

LogicalResult verifyWaits(fsdp::FuncOp function) {
  SmallVector<fsdp::Collective> inFlight;
  for (Operation &op : *function.getBody()) {
    if (auto wait = dyn_cast<fsdp::WaitOp>(op))
      llvm::erase(inFlight, wait.getPending().getDefiningOp<fsdp::Collective>());
    for (const fsdp::Collective collective : inFlight)
      if (!isView(&op) && failed(verifyBeside(&op, collective)))
        return failure();
    if (auto collective = dyn_cast<fsdp::Collective>(op))
      inFlight.push_back(collective);
  }
  return success();
}

LogicalResult verifyReshards(fsdp::FuncOp function) {
  for (auto gather : function.getOps<fsdp::AllGatherOp>()) {
    for (const Value whole : getWait(gather).getValues()) {
      const SmallVector<OpOperand *> uses = getConsumers(whole);
      const auto *reshard = llvm::find_if(uses, [](OpOperand *use) { return isa<fsdp::ReshardOp>(use->getOwner()); });
      if (reshard == uses.end())
        return gather.emitOpError("gathers ") << fsdp::getSegmentOf(whole) << ", which is never resharded";
      if (std::next(reshard) != uses.end())
        return withNote((*std::next(reshard))->getOwner()->emitOpError("uses ")
                            << fsdp::getSegmentOf(whole) << " after its reshard",
                        (*reshard)->getOwner(), "resharded here");
    }
  }
  return success();
}

LogicalResult verifyPlacement(fsdp::FuncOp function) {
  if (!function.getArenaBytesAttr())
    return function.emitOpError("has no arena; run --fsdp-plan-memory first");
  const int64_t arenaBytes = function.getArenaBytesAttr().getInt();
  const SmallVector<Buffer, 0> buffers = findBuffers(function);
  const auto module = function->getParentOfType<ModuleOp>();
  if (auto budget = fsdp::findDeclaration<fsdp::BudgetOp>(module)) {
    const int64_t room = budget.getBytesAttr().getInt() - budget.getFixedBytesAttr().getInt();
    if (arenaBytes + budget.getWorkspaceBytesAttr().getInt() > room)
      return function.emitOpError("has an arena of ")
             << arenaBytes << " bytes, but the budget leaves " << room - budget.getWorkspaceBytesAttr().getInt();
  }
  const int64_t keptBytes = function.getName() == "tables" ? findKeptBytes(module) : 0;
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
    if (offset < keptBytes)
      return buffer.owner->emitOpError("takes bytes from ")
             << offset << ", but those up to " << keptBytes << " are kept across micro-batches";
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

/// Checks that the arena of each invoked function lies above the caller's buffers. It adds to `arenaBytes`.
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

/// Checks that the gradient's place is written once before it, and its buffer reduced once after it.
LogicalResult verifyReduced(fsdp::GradientOp gradient) {
  auto place = gradient.getValue().getDefiningOp<fsdp::ParameterViewOp>();
  if (!place || place.getParameterAttr() != gradient.getParameterAttr() ||
      !place.getSource().getDefiningOp<fsdp::GradientBufferOp>())
    return gradient.emitOpError("is not at the place of ")
           << gradient.getParameterAttr() << " in a gradient buffer, so it is never reduced";
  const bool isWritten = llvm::any_of(getConsumers(place), [&](OpOperand *use) {
    auto call = dyn_cast<compute::CallOp>(use->getOwner());
    return call && use->getOperandNumber() >= call.getInputs().size() && call->isBeforeInBlock(gradient);
  });
  if (!isWritten)
    return gradient.emitOpError("is not computed: no call before it writes its place");
  SmallVector<fsdp::ReduceScatterOp> reductions;
  for (OpOperand *use : getConsumers(place.getSource()))
    if (auto reduce = dyn_cast<fsdp::ReduceScatterOp>(use->getOwner()))
      reductions.push_back(reduce);
  if (reductions.size() != 1)
    return gradient.emitOpError("is reduced ") << reductions.size() << " times, not exactly once";
  if (reductions.front()->isBeforeInBlock(gradient))
    return withNote(gradient.emitOpError("is computed after its buffer is reduced"), reductions.front(),
                    "reduced here");
  return success();
}

/// Checks the gradients of one function, and adds the segments that it reduces to `reduced`.
LogicalResult verifyGradients(fsdp::FuncOp function, llvm::MapVector<Attribute, Operation *> &reduced) {
  DenseMap<Attribute, Operation *> gradients;
  for (auto gradient : function.getOps<fsdp::GradientOp>()) {
    if (auto [first, isNew] = gradients.try_emplace(gradient.getParameterAttr(), gradient); !isNew)
      return withNote(gradient.emitOpError("is the second gradient of ") << gradient.getParameterAttr(), first->second,
                      "the first is here");
    if (failed(verifyReduced(gradient)))
      return failure();
  }
  for (auto reduce : function.getOps<fsdp::ReduceScatterOp>()) {
    for (auto [segment, buffer] : llvm::zip_equal(reduce.getSegments(), reduce.getBuffers())) {
      if (!buffer.getDefiningOp<fsdp::GradientBufferOp>() || fsdp::getSegmentOf(buffer) != segment)
        return reduce.emitOpError("reduces to ") << segment << " what is not its gradient buffer";
      if (auto [first, isNew] = reduced.try_emplace(segment, reduce); !isNew)
        return withNote(reduce.emitOpError("reduces ") << segment << " a second time", first->second,
                        "the first is here");
    }
  }
  return success();
}

/// A step ends in one function or another, so each that updates must apply every gradient.
LogicalResult verifyApplied(ModuleOp module, const llvm::MapVector<Attribute, Operation *> &reduced) {
  const auto verifyAllApplied = [](const llvm::MapVector<Attribute, Operation *> &left) -> LogicalResult {
    if (left.empty())
      return success();
    return left.front().second->emitOpError("reduces ") << left.front().first << ", which no optimizer step updates";
  };
  bool isAnyUpdate = false;
  for (auto function : module.getOps<fsdp::FuncOp>()) {
    if (function.getOps<fsdp::OptimizerStepOp>().empty())
      continue;
    isAnyUpdate = true;
    llvm::MapVector<Attribute, Operation *> left = reduced;
    for (auto step : function.getOps<fsdp::OptimizerStepOp>()) {
      if (!step.getSegmentsAttr())
        return step.emitOpError("is not sharded; run --fsdp-insert-reduce-scatter first");
      for (const Attribute segment : step.getSegmentsAttr())
        if (left.erase(segment) == 0)
          return step.emitOpError("updates ") << segment << ", which has no reduced gradient left to apply";
    }
    if (failed(verifyAllApplied(left)))
      return failure();
  }
  return isAnyUpdate ? success() : verifyAllApplied(reduced);
}

/// Checks that every copy of the state that the mesh keeps takes part in each step.
LogicalResult verifyCopiesFollow(fsdp::FuncOp function, fsdp::MeshOp mesh) {
  for (auto reduce : function.getOps<fsdp::ReduceScatterOp>())
    if (mesh.hasReplicas() && !reduce.getAcrossReplicas())
      return reduce.emitOpError("reduces ")
             << reduce.getSegments()[0] << ", whose gradient is never summed over the replicas";
  for (auto step : function.getOps<fsdp::OptimizerStepOp>()) {
    for (const Attribute segment : step.getSegments().value_or(ArrayAttr::get(step.getContext(), {}))) {
      const auto refreshes = [&](Operation &op) {
        auto gather = dyn_cast<fsdp::AllGatherResidentOp>(op);
        return gather && llvm::is_contained(gather.getSegments(), segment);
      };
      if (mesh.needsRefresh() && std::none_of(step->getIterator(), function.getBody()->end(), refreshes))
        return step.emitOpError("updates a shard of ")
               << segment << ", which the other ranks' resident weights never get";
    }
  }
  return success();
}

/// A call may write into another's result, which is then gone.
LogicalResult verifyOverwrites(fsdp::FuncOp function) {
  for (auto call : function.getOps<compute::CallOp>()) {
    for (Value old : call.getDestinations()) {
      while (isView(old.getDefiningOp()))
        old = old.getDefiningOp()->getOperand(0);
      if (Operation *last = getConsumers(old).back()->getOwner(); old.getDefiningOp<compute::CallOp>() && last != call)
        return withNote(last->emitOpError("reads a tensor that has been overwritten"), call, "overwritten here");
    }
  }
  return success();
}

LogicalResult verifyEarlyUpdates(fsdp::FuncOp function, fsdp::MeshOp mesh, bool needsFunctions) {
  auto permits = function.getOps<fsdp::AllowUpdatesOp>();
  if (permits.empty())
    return success();
  fsdp::AllowUpdatesOp permit = *permits.begin();
  if (mesh.getResident() || mesh.hasReplicas() || needsFunctions)
    return permit.emitOpError("needs a mesh without replicas or resident weights, and a kernel for each rule");
  DenseMap<Attribute, Operation *> updated;
  for (Operation &op : *function.getBody()) {
    auto reduce = dyn_cast<fsdp::ReduceScatterOp>(op);
    if (reduce ? op.isBeforeInBlock(permit) : isa<fsdp::TallyOp>(op) && permit->isBeforeInBlock(&op))
      return withNote(permit.emitOpError("must come after the tallies and before the reductions"), &op,
                      "this is on the wrong side");
    for (const Attribute segment : reduce ? reduce.getSegments().getValue() : ArrayRef<Attribute>())
      updated[segment] = reduce;
    for (const Attribute segment : findStoredReads(&op))
      if (Operation *update = updated.lookup(segment))
        return withNote(op.emitOpError(isa<fsdp::WaitOp>(op) ? "waits for " : "reads ")
                            << segment << ", whose shards may have been updated",
                        update, "by this reduction");
  }
  return success();
}

LogicalResult verifySchedule(ModuleOp module) {
  const Layout layout(module);
  if (failed(layout.verifyComplete()))
    return failure();
  llvm::MapVector<Attribute, Operation *> reduced;
  const bool needsFunctions = hasRulesWithoutKernel(module);
  llvm::StringMap<int64_t> arenaBytes;
  for (auto function : module.getOps<fsdp::FuncOp>())
    if (failed(verifyUniform(function)) || failed(verifyWaits(function)) || failed(verifyReshards(function)) ||
        failed(verifyGradients(function, reduced)) || failed(verifyCopiesFollow(function, layout.getMesh())) ||
        failed(verifyOverwrites(function)) || failed(verifyEarlyUpdates(function, layout.getMesh(), needsFunctions)) ||
        failed(verifyPlacement(function)) || failed(verifyFrames(function, arenaBytes)))
      return failure();
  return success(succeeded(verifyApplied(module, reduced)) && succeeded(verifyUpdate(module, layout)));
}

struct VerifySchedulePass : impl::VerifyScheduleBase<VerifySchedulePass> {
  void runOnOperation() override {
    if (failed(verifySchedule(getOperation())))
      signalPassFailure();
    markAllAnalysesPreserved();
  }
};

} // namespace
} // namespace fsdpc
