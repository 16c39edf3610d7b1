// Checks of the way from a gradient to the weights that it changes.

#include "passes/analysis/Aliases.h"
#include "passes/verify/Checks.h"

using namespace mlir;

namespace fsdpc {
namespace {

/// Checks that the gradient's place is written before it, and that its buffer is sent only after it.
LogicalResult verifyComputed(fsdp::GradientOp gradient) {
  auto place = gradient.getValue().getDefiningOp<fsdp::ParameterViewOp>();
  auto buffer = place ? place.getSource().getDefiningOp<fsdp::GradientBufferOp>() : nullptr;
  if (!buffer || buffer.getKept() || place.getParameterAttr() != gradient.getParameterAttr())
    return gradient.emitOpError("is not at the place of ")
           << gradient.getParameterAttr() << " in a micro-batch's gradient buffer, so it is never reduced";
  const bool isWritten = llvm::any_of(getConsumers(place), [&](OpOperand *use) {
    return isa<compute::CallOp>(use->getOwner()) && mayWrite(*use) && use->getOwner()->isBeforeInBlock(gradient);
  });
  if (!isWritten)
    return gradient.emitOpError("is not computed: no call before it writes its place");
  for (Operation *user : buffer->getUsers())
    if (isa<fsdp::Asynchronous>(user) && user->isBeforeInBlock(gradient))
      return withNote(gradient.emitOpError("is computed after its buffer is reduced"), user, "reduced here");
  return success();
}

/// The segments whose gradient shards an op fills.
SmallVector<Attribute> findReduced(Operation *op) {
  SmallVector<Attribute> segments;
  if (auto transfer = dyn_cast<fsdp::Transfer>(op))
    for (const Value target : transfer.getTargets())
      if (const std::optional<fsdp::Stored> stored = findStored(target); stored && stored->slot == fsdp::Slot::Gradient)
        segments.push_back(stored->tensor);
  return segments;
}

/// A step that has updated early must not update again, and one that has not must not leave that out.
LogicalResult verifyEarlyEnding(fsdp::AllowUpdatesOp permit, fsdp::FuncOp function) {
  const auto module = function->getParentOfType<ModuleOp>();
  auto ending = fsdp::findFunction(module, "early_update", function.getVariant());
  if (!ending && fsdp::findFunction(module, "update", function.getVariant()))
    return permit.emitOpError("needs a function \"early_update\" to end its steps");
  if (ending && !ending.getOps<fsdp::ShardUser>().empty())
    return (*ending.getOps<fsdp::ShardUser>().begin())
        .emitOpError("reads gradient shards, but a step that updates early stores none");
  return success();
}

} // namespace

LogicalResult verifyGradients(fsdp::FuncOp function, Reductions &reduced) {
  DenseMap<Attribute, Operation *> gradients;
  for (auto gradient : function.getOps<fsdp::GradientOp>()) {
    if (auto [first, isNew] = gradients.try_emplace(gradient.getParameterAttr(), gradient); !isNew)
      return withNote(gradient.emitOpError("is the second gradient of ") << gradient.getParameterAttr(), first->second,
                      "the first is here");
    if (failed(verifyComputed(gradient)))
      return failure();
  }
  // Within a function, `verifyModes` counts the reductions.
  for (Operation &op : *function.getBody())
    for (const Attribute segment : findReduced(&op))
      if (Operation *first = reduced.try_emplace(segment, &op).first->second; first->getBlock() != op.getBlock())
        return withNote(op.emitOpError("reduces ") << segment << ", as another function does", first, "here");
  return success();
}

LogicalResult verifyResidentWeights(fsdp::FuncOp function, fsdp::MeshOp mesh) {
  if (!mesh.needsRefresh())
    return success();
  const SymbolTable symbols(function->getParentOp());
  for (auto step : function.getOps<fsdp::OptimizerStepOp>()) {
    // The slots that hold the new weights whole. A rounded copy counts only if it is made of those.
    DenseSet<std::pair<Attribute, fsdp::Slot>> renewed;
    for (Operation *op = step; op != nullptr; op = op->getNextNode()) {
      auto transfer = dyn_cast<fsdp::Transfer>(op);
      if (!transfer || !bitEnumContainsAny(transfer.getModes(), fsdp::Modes::Only))
        continue;
      for (auto [source, target] : llvm::zip_equal(transfer.getSources(), transfer.getTargets())) {
        auto whole = target.getDefiningOp<fsdp::ResidentOp>();
        if (!whole || findStored(source) != fsdp::Stored{fsdp::Slot::Weights, whole.getSegmentAttr()})
          continue;
        const ArrayAttr axes = transfer.getAxes();
        if (axes ? axes == mesh.getStateAxes() : renewed.contains({whole.getSegmentAttr(), fsdp::Slot::Weights}))
          renewed.insert({whole.getSegmentAttr(), whole.getSlot()});
      }
    }
    for (const Attribute name : step.getSegments().value_or(ArrayAttr::get(step.getContext(), {}))) {
      if (!renewed.contains({name, fsdp::Slot::Weights}))
        return step.emitOpError("updates a shard of ") << name << ", which the other ranks' resident weights never get";
      if (symbols.lookup<fsdp::SegmentOp>(cast<FlatSymbolRefAttr>(name).getAttr()).getRounded() &&
          !renewed.contains({name, fsdp::Slot::Rounded}))
        return step.emitOpError("updates a shard of ") << name << ", which the other ranks' rounded copies never get";
    }
  }
  return success();
}

LogicalResult verifyEarlyUpdates(fsdp::FuncOp function, fsdp::MeshOp mesh, bool hasRulesWithoutKernel) {
  auto permits = function.getOps<fsdp::AllowUpdatesOp>();
  if (permits.empty())
    return success();
  fsdp::AllowUpdatesOp permit = *permits.begin();
  if (mesh.getResident() || mesh.hasReplicas() || hasRulesWithoutKernel)
    return permit.emitOpError("needs a mesh without replicas or resident weights, and a kernel for each rule");
  for (auto gradient : function.getOps<fsdp::GradientOp>())
    if (gradient.getConditionAttr())
      return withNote(permit.emitOpError("cannot update a parameter that the step may not use"), gradient,
                      "this gradient has a condition");
  DenseMap<Attribute, Operation *> updated;
  for (Operation &op : *function.getBody()) {
    auto transfer = dyn_cast<fsdp::Transfer>(op);
    const bool updates = transfer && transfer.getUpdating();
    if (updates ? op.isBeforeInBlock(permit) : isa<fsdp::TallyOp>(op) && permit->isBeforeInBlock(&op))
      return withNote(permit.emitOpError("must come after the tallies and before the reductions"), &op,
                      "this is on the wrong side");
    for (const Attribute segment : updates ? findReduced(&op) : SmallVector<Attribute>())
      updated[segment] = &op;
    for (const Attribute segment : findStoredReads(&op))
      if (Operation *update = updated.lookup(segment))
        return withNote(op.emitOpError(isa<fsdp::WaitOp>(op) ? "waits for " : "reads ")
                            << segment << ", whose shards may have been updated",
                        update, "by this reduction");
  }
  return verifyEarlyEnding(permit, function);
}

LogicalResult verifyApplied(ModuleOp module, const Reductions &reduced) {
  const auto verifyAllApplied = [](const Reductions &left) -> LogicalResult {
    if (left.empty())
      return success();
    return left.front().second->emitOpError("reduces ") << left.front().first << ", which no optimizer step updates";
  };
  bool isAnyUpdate = false;
  for (auto function : module.getOps<fsdp::FuncOp>()) {
    if (function.getOps<fsdp::OptimizerStepOp>().empty())
      continue;
    isAnyUpdate = true;
    Reductions left = reduced;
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
  // The caller of a module applies the gradients itself.
  const bool isCall =
      fsdp::findFunction(module, fsdp::kCallBackward, {fsdp::getDefaultPrecision(module), false}) != nullptr;
  return isAnyUpdate || isCall ? success() : verifyAllApplied(reduced);
}

} // namespace fsdpc
