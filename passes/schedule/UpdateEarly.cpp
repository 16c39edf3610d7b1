#include "dialects/compute/Operators.h"
#include "passes/Passes.h"
#include "passes/analysis/Aliases.h"
#include "passes/analysis/Rules.h"
#include "passes/kernels/Elementwise.h"

using namespace mlir;

namespace fsdpc {

#define GEN_PASS_DEF_UPDATEEARLY
#include "passes/Passes.h.inc"

namespace {

bool cannotFail(compute::CallOp call) { return compute::hasProperty(call, compute::CannotFail) || isElementwise(call); }

void allowUpdates(fsdp::FuncOp function) {
  const auto reductions = llvm::to_vector(function.getOps<fsdp::ReduceScatterOp>());
  const auto isLoss = [](fsdp::TallyOp tally) { return tally.getName() == "loss"; };
  const auto isSerial = [](fsdp::ReduceScatterOp each) {
    return getWait(each) && each->getNextNode() == getWait(each);
  };
  if (reductions.empty() || llvm::none_of(function.getOps<fsdp::TallyOp>(), isLoss) ||
      !llvm::all_of(reductions, isSerial) || !function.getOps<fsdp::AllowUpdatesOp>().empty())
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
  for (Operation *op = start->getNextNode(); op != nullptr; op = op->getNextNode())
    if (auto call = dyn_cast<compute::CallOp>(op); call && !cannotFail(call))
      return;

  OpBuilder builder(function.getContext());
  builder.setInsertionPointAfter(start);
  Operation *previous = fsdp::AllowUpdatesOp::create(builder, start->getLoc());
  for (auto reduce : reductions) {
    for (const Attribute segment : reduce.getSegments())
      if (Operation *reader = lastReaders.lookup(segment); reader != nullptr && previous->isBeforeInBlock(reader))
        previous = reader;
    if (reduce->isBeforeInBlock(previous)) {
      reduce->moveAfter(previous);
      getWait(reduce)->moveAfter(reduce);
    }
    previous = getWait(reduce);
  }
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
      llvm::for_each(getOperation().getOps<fsdp::FuncOp>(), allowUpdates);
  }
};

} // namespace
} // namespace fsdpc
