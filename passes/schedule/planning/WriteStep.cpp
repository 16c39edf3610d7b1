#include "mlir/IR/IRMapping.h"
#include "passes/Passes.h"
#include "passes/analysis/Aliases.h"
#include "passes/schedule/planning/Step.h"

using namespace mlir;

namespace fsdpc {
namespace {

using Kind = planner::Schedule::Step::Kind;

/// Writes a new body after the old one's ops, which it copies from and then erases.
class StepWriter {
public:
  StepWriter(Step &step, const planner::Schedule &schedule, Streams streams)
      : step(step), schedule(schedule), streams(streams), builder(OpBuilder::atBlockEnd(step.function.getBody())),
        loc(step.function.getLoc()), wholes(step.segments.size()), buffers(step.segments.size()),
        pending(schedule.collectives.size()), members(schedule.members.size()) {}

  void run() {
    const SmallVector<Operation *> old = llvm::to_vector(llvm::make_pointer_range(*step.function.getBody()));
    owesBackward = llvm::any_of(old, llvm::IsaPred<fsdp::BackwardOp>);
    owesPermit = step.graph.firstUpdate >= 0;
    for (const auto [kind, index] : schedule.steps) {
      // The reshards after forward's last call still belong to forward.
      if (callCount == step.graph.backwardStart && kind != Kind::Reshard)
        markBackward();
      if (kind == Kind::Call || kind == Kind::Repeat)
        call(index, kind == Kind::Repeat);
      else if (kind == Kind::Open)
        buffers[index] =
            fsdp::GradientBufferOp::create(builder, loc, fsdp::getGradientType(step.segments[index].getType()),
                                           FlatSymbolRefAttr::get(step.segments[index]), nullptr);
      else if (kind == Kind::Start)
        pending[index] = start(schedule.collectives[index]);
      else if (kind == Kind::Wait)
        wait(index);
      else
        fsdp::ReshardOp::create(builder, loc, members[index]);
    }
    markBackward();
    for (Operation *op : llvm::reverse(old))
      op->erase();
  }

private:
  void markBackward() {
    if (std::exchange(owesBackward, false))
      fsdp::BackwardOp::create(builder, loc);
  }

  /// The value that now stands for one of the old body. An op that only yields an address is copied at its first
  /// use, and a view again for each copy of its source.
  Value present(Value old) {
    if (isa<BlockArgument>(old))
      return old;
    if (const Value result = results.lookup(old))
      return result;
    if (step.gathered.contains(old))
      return wholes[step.gathered.at(old)];
    if (step.gradientBuffers.contains(old))
      return buffers[step.gradientBuffers.at(old)];
    Operation *op = old.getDefiningOp();
    const Value source = isView(op) ? present(op->getOperand(0)) : Value();
    Value &copy = copies[{old, source}];
    if (!copy) {
      copy = builder.clone(*op)->getResult(0);
      if (source)
        copy.getDefiningOp()->setOperand(0, source);
    }
    return copy;
  }

  void call(int number, bool isRepeat) {
    Operation *old = step.calls[number];
    IRMapping operands;
    old->walk([&](Operation *user) {
      for (Value operand : user->getOperands())
        if (operand.getParentBlock() == old->getBlock())
          operands.map(operand, present(operand));
    });
    Operation *copy = builder.clone(*old, operands);
    if (isRepeat)
      copy->setDiscardableAttr(kRepeatAttribute, builder.getUnitAttr());
    for (auto [before, after] : llvm::zip_equal(old->getResults(), copy->getResults()))
      if (!isRepeat || schedule.isRecomputed[step.tensors.at(getStorage(before))] != 0)
        results[before] = after;
    loc = old->getLoc();
    ++callCount;
  }

  Value start(const planner::Schedule::Collective &collective) {
    SmallVector<Attribute> names;
    SmallVector<Type> types;
    SmallVector<Value> sent;
    for (const int segment : schedule.segmentsOf(collective)) {
      names.push_back(FlatSymbolRefAttr::get(step.segments[segment]));
      types.push_back(step.gatheredTypes[segment]);
      sent.push_back(buffers[segment]);
    }
    const fsdp::Stream own = collective.isGather ? fsdp::Stream::Gather : fsdp::Stream::Reduce;
    const fsdp::Stream stream = streams == Streams::Serial ? fsdp::Stream::Compute : own;
    if (collective.isGather)
      return fsdp::AllGatherOp::create(builder, loc, builder.getType<fsdp::PendingType>(types),
                                       builder.getArrayAttr(names), stream, nullptr, collective.isOnce)
          ->getResult(0);
    if (std::exchange(owesPermit, false))
      fsdp::AllowUpdatesOp::create(builder, loc);
    return fsdp::ReduceScatterOp::create(builder, loc, fsdp::PendingType::get(builder.getContext(), {}), sent,
                                         builder.getArrayAttr(names), stream, collective.isOnce,
                                         step.graph.hasReplicas(), nullptr)
        ->getResult(0);
  }

  void wait(int number) {
    auto op = fsdp::WaitOp::create(builder, loc, pending[number]);
    for (int member = schedule.collectives[number].firstMember; const Value whole : op.getValues()) {
      wholes[schedule.members[member]] = whole;
      members[member++] = whole;
    }
  }

  Step &step;
  const planner::Schedule &schedule;
  Streams streams;
  OpBuilder builder;
  /// The location of the last call, which the collectives after it share.
  Location loc;
  int callCount = 0;
  bool owesBackward = false;
  bool owesPermit = false;
  /// The present gathered weights and gradient buffer of each segment.
  std::vector<Value> wholes;
  std::vector<Value> buffers;
  /// The value of each of the schedule's collectives, and of each member of a gather.
  std::vector<Value> pending;
  std::vector<Value> members;
  DenseMap<Value, Value> results;
  DenseMap<std::pair<Value, Value>, Value> copies;
};

} // namespace

void Step::rewrite(const planner::Plan &plan, Streams newStreams) {
  if (needsSchedule(function))
    StepWriter(*this, planner::Scheduler(graph).run(plan), newStreams).run();
}

} // namespace fsdpc
