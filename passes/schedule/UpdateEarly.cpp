#include "dialects/compute/Operators.h"
#include "passes/Passes.h"
#include "passes/analysis/Aliases.h"
#include "passes/analysis/CheckedIndices.h"
#include "passes/analysis/Rules.h"
#include "passes/kernels/Elementwise.h"

using namespace mlir;

namespace fsdpc {

#define GEN_PASS_DEF_UPDATEEARLY
#include "passes/Passes.h.inc"

namespace {

bool mayFailAfter(Operation *start) {
  CheckedIndices checked;
  for (auto call : start->getBlock()->getOps<compute::CallOp>()) {
    if (!start->isBeforeInBlock(call))
      checked.add(call);
    else if (!compute::hasProperty(call, compute::CannotFail) && !isElementwise(call) && !checked.covers(call))
      return true;
  }
  return false;
}

/// Adds a copy of the function `update` in which the step is already applied.
void addEarlyUpdate(fsdp::FuncOp update) {
  OpBuilder builder(update.getContext());
  builder.setInsertionPointAfter(update);
  auto copy = cast<fsdp::FuncOp>(builder.clone(*update));
  copy.setName("early_update");
  for (auto step : llvm::to_vector(copy.getOps<fsdp::OptimizerStepOp>())) {
    builder.setInsertionPoint(step);
    step.replaceAllUsesWith(
        fsdp::AppliedSquaresOp::create(builder, step.getLoc(), step.getType(), nullptr).getResult());
    step.erase();
  }
  eraseDeadOps(copy);
}

void allowUpdates(fsdp::FuncOp function) {
  auto reductions = llvm::to_vector(function.getOps<fsdp::ReduceScatterOp>());
  llvm::erase_if(reductions, [](fsdp::ReduceScatterOp each) {
    return !llvm::all_of(each.getTargets(), [](Value target) { return findStored(target).has_value(); });
  });
  const auto isLoss = [](fsdp::TallyOp tally) { return tally.getName() == "loss"; };
  const auto isSerial = [](fsdp::ReduceScatterOp each) {
    return !each.getAfter() && getWait(each) && each->getNextNode() == getWait(each);
  };
  if (reductions.empty() || llvm::none_of(function.getOps<fsdp::TallyOp>(), isLoss) ||
      !llvm::all_of(reductions, isSerial) || !function.getOps<fsdp::AllowUpdatesOp>().empty())
    return;
  // Whether such a parameter is updated is known only after all ranks' backward.
  if (llvm::any_of(function.getOps<fsdp::GradientOp>(),
                   [](fsdp::GradientOp each) { return each.getConditionAttr() != nullptr; }))
    return;
  Operation *start = reductions.front()->getPrevNode();
  // By segment: the last op that reads its stored weights.
  DenseMap<Attribute, Operation *> lastReaders;
  for (Operation &op : *function.getBody()) {
    if (isa<fsdp::TallyOp, fsdp::BackwardOp>(op) && start->isBeforeInBlock(&op))
      start = &op;
    for (const Attribute segment : findStoredReads(&op))
      lastReaders[segment] = &op;
  }
  if (mayFailAfter(start))
    return;

  OpBuilder builder(function.getContext());
  builder.setInsertionPointAfter(start);
  Operation *previous = fsdp::AllowUpdatesOp::create(builder, start->getLoc());
  for (auto reduce : reductions) {
    reduce.setUpdating(true);
    for (const Value shard : reduce.getTargets())
      if (Operation *reader = lastReaders.lookup(findStored(shard)->tensor);
          reader != nullptr && previous->isBeforeInBlock(reader))
        previous = reader;
    if (reduce->isBeforeInBlock(previous)) {
      reduce->moveAfter(previous);
      getWait(reduce)->moveAfter(reduce);
    }
    previous = getWait(reduce);
  }
  const auto module = function->getParentOfType<ModuleOp>();
  auto update = fsdp::findFunction(module, "update", function.getVariant());
  if (update && !fsdp::findFunction(module, "early_update", function.getVariant()))
    addEarlyUpdate(update);
}

/// An early update divides by the sum of the loss's counts, and cannot wait for anything that is computed from it.
bool dividesByTotal(ModuleOp module) {
  const auto check = [](fsdp::OptimizerStepOp step) {
    return getStorage(step.getCount()).getDefiningOp<compute::CallOp>() ? WalkResult::interrupt()
                                                                        : WalkResult::advance();
  };
  return !module.walk(check).wasInterrupted();
}

struct UpdateEarlyPass : impl::UpdateEarlyBase<UpdateEarlyPass> {
  void runOnOperation() override {
    auto mesh = fsdp::findDeclaration<fsdp::MeshOp>(getOperation());
    if (mesh && !mesh.getResident() && !mesh.hasReplicas() && !hasRulesWithoutKernel(getOperation()) &&
        dividesByTotal(getOperation()))
      llvm::for_each(llvm::to_vector(getOperation().getOps<fsdp::FuncOp>()), allowUpdates);
  }
};

} // namespace
} // namespace fsdpc
