#include "passes/Passes.h"
#include "passes/analysis/Aliases.h"

using namespace mlir;

namespace fsdpc {

#define GEN_PASS_DEF_SCHEDULESTREAMS
#include "passes/Passes.h.inc"

namespace {

bool reshardsSegmentOf(Operation *op, fsdp::AllGatherOp gather) {
  auto reshard = dyn_cast<fsdp::ReshardOp>(op);
  return reshard && llvm::is_contained(gather.getSegments(), fsdp::getSegmentOf(reshard.getGathered()));
}

/// The ops with which compute turns to another bucket: a gather's wait, and the first use in
/// backward of a bucket that stayed gathered.
DenseSet<Operation *> findTurns(fsdp::FuncOp function) {
  DenseSet<Operation *> turns;
  DenseSet<Operation *> carriedOver;
  bool isBackward = false;
  for (Operation &op : *function.getBody()) {
    isBackward |= isa<fsdp::BackwardOp>(op);
    if (auto wait = dyn_cast<fsdp::WaitOp>(op); wait && wait.getPending().getDefiningOp<fsdp::AllGatherOp>()) {
      turns.insert(wait);
      if (!isBackward)
        carriedOver.insert(wait);
    }
    if (!isBackward || !isa<compute::CallOp>(op))
      continue;
    for (const Value operand : op.getOperands())
      if (carriedOver.erase(getStorage(operand).getDefiningOp()))
        turns.insert(&op);
  }
  return turns;
}

/// Moves `gather` up to the start of the `depth`-th bucket's compute before its own.
void hoist(fsdp::AllGatherOp gather, const DenseSet<Operation *> &turns, unsigned depth) {
  Operation *target = gather;
  for (unsigned passed = 0; passed < depth && target->getPrevNode() != nullptr;) {
    Operation *previous = target->getPrevNode();
    // Gathers keep their order, see finished updates, and never hold one segment twice.
    if (isa<fsdp::AllGatherOp, fsdp::OptimizerStepOp>(previous) || reshardsSegmentOf(previous, gather))
      break;
    if (turns.contains(previous) && ++passed == depth && isa<fsdp::WaitOp>(previous))
      break;
    target = previous;
  }
  if (target != gather)
    gather->moveBefore(target);
}

/// Moves the wait of `reduce` down to the next op that needs the reduction or its communicator.
void sinkWait(fsdp::ReduceScatterOp reduce) {
  auto wait = getWait(reduce);
  Block *body = wait->getBlock();
  wait->moveBefore(
      body,
      std::find_if(
          wait->getIterator(), body->end(),
          llvm::IsaPred<fsdp::ReduceScatterOp, fsdp::AllReduceOp, fsdp::GradientSquaresOp, fsdp::OptimizerStepOp>));
}

struct ScheduleStreamsPass : impl::ScheduleStreamsBase<ScheduleStreamsPass> {
  using Base::Base;

  void runOnOperation() override {
    for (auto function : getOperation().getOps<fsdp::FuncOp>()) {
      const DenseSet<Operation *> turns = findTurns(function);
      for (auto gather : llvm::to_vector(function.getOps<fsdp::AllGatherOp>())) {
        if (gather.getStream() == fsdp::Stream::Compute) {
          gather.setStream(fsdp::Stream::Gather);
          hoist(gather, turns, prefetch);
        }
      }
      for (auto reduce : llvm::to_vector(function.getOps<fsdp::ReduceScatterOp>())) {
        if (reduce.getStream() == fsdp::Stream::Compute && getWait(reduce)) {
          reduce.setStream(fsdp::Stream::Reduce);
          sinkWait(reduce);
        }
      }
    }
  }
};

} // namespace
} // namespace fsdpc
