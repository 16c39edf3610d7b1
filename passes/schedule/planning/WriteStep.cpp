#include "mlir/IR/IRMapping.h"
#include "passes/Passes.h"
#include "passes/analysis/Aliases.h"
#include "passes/analysis/SegmentBuckets.h"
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
        mesh(fsdp::findDeclaration<fsdp::MeshOp>(step.function->getParentOfType<ModuleOp>())),
        loc(step.function.getLoc()), wholes(step.segments.size()), buffers(step.segments.size()),
        pending(schedule.collectives.size()), members(schedule.members.size()), copied(schedule.collectives.size()) {}

  void run() {
    const SmallVector<Operation *> old = llvm::to_vector(llvm::make_pointer_range(*step.function.getBody()));
    owesBackward = llvm::any_of(old, llvm::IsaPred<fsdp::BackwardOp>);
    owesPermit = step.graph.firstUpdate >= 0;
    declarePlaces();
    for (const auto [kind, index] : schedule.steps) {
      // The reshards after forward's last call still belong to forward.
      if (callCount == step.graph.backwardStart && kind != Kind::Reshard)
        markBackward();
      if (kind == Kind::Call || kind == Kind::Repeat)
        call(index, kind == Kind::Repeat);
      else if (kind == Kind::Open)
        buffers[index] =
            fsdp::GradientBufferOp::create(builder, loc, fsdp::getGradientType(step.segments[index].getType()),
                                           step.segments[index].getSymName(), false, nullptr);
      else if (kind == Kind::Start && schedule.collectives[index].isMove())
        pending[index] = move(index);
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
  void declarePlaces() {
    for (auto [segment, places] : llvm::zip_equal(step.segments, schedule.places)) {
      segment.setWeightsIn(static_cast<fsdp::Space>(places.tiers[planner::kWeights]));
      segment.setGradientIn(static_cast<fsdp::Space>(places.tiers[planner::kGradient]));
      segment.setStateIn(static_cast<fsdp::Space>(places.tiers[planner::kOptimizerState]));
      segment.setUpdatesOnHost(places.updatesOnHost);
    }
  }

  void markBackward() {
    if (std::exchange(owesBackward, false))
      fsdp::BackwardOp::create(builder, loc);
  }

  /// The value that now stands for one of the old body. An op that only yields an address is copied at its first
  /// use, and a view again for each copy of its source.
  Value present(Value old) {
    if (isa<BlockArgument>(old))
      return old;
    if (const Value original = step.moved.lookup(old))
      return present(original);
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
    for (const Value result : isRepeat ? ValueRange() : ValueRange(old->getResults()))
      if (const auto tensor = step.tensors.find(getStorage(result)); tensor != step.tensors.end())
        latest[tensor->second] = result;
    loc = old->getLoc();
    ++callCount;
  }

  Value start(const planner::Schedule::Collective &collective) {
    SmallVector<fsdp::SegmentOp> segments;
    SmallVector<Type> types;
    SmallVector<Value> sent;
    for (const int segment : schedule.segmentsOf(collective)) {
      segments.push_back(step.segments[segment]);
      types.push_back(step.gatheredTypes[segment]);
      sent.push_back(buffers[segment]);
    }
    const fsdp::Stream own = collective.isGather ? fsdp::Stream::Gather : fsdp::Stream::Reduce;
    const BucketOptions options{streams == Streams::Serial ? fsdp::Stream::Compute : own, collective.isOnce};
    if (collective.isGather) {
      const GatheredBucket gathered = createBucketGather(builder, loc, mesh, segments, types, options);
      llvm::copy(gathered.buffers, members.begin() + collective.firstMember);
      return gathered.pending;
    }
    if (std::exchange(owesPermit, false))
      fsdp::AllowUpdatesOp::create(builder, loc);
    return createBucketReduction(builder, loc, mesh, segments, sent, options, step.graph.firstUpdate >= 0);
  }

  Value move(int number) {
    const planner::Schedule::Collective &copy = schedule.collectives[number];
    const Value source = copy.isGather ? spills.at(copy.tensor) : present(latest.at(copy.tensor));
    copied[number] = fsdp::ScratchOp::create(builder, loc, source.getType(), nullptr,
                                             copy.isGather ? fsdp::Space::Device : static_cast<fsdp::Space>(copy.tier));
    spills.try_emplace(copy.tensor, copied[number]);
    return fsdp::CopyOp::create(builder, loc, fsdp::PendingType::get(builder.getContext(), {}), source, copied[number],
                                nullptr, nullptr, nullptr, copy.isGather ? fsdp::Stream::Gather : fsdp::Stream::Reduce)
        .getPending();
  }

  void wait(int number) {
    fsdp::WaitOp::create(builder, loc, pending[number]);
    const planner::Schedule::Collective &collective = schedule.collectives[number];
    if (collective.isMove() && collective.isGather)
      results[latest.at(collective.tensor)] = copied[number];
    else if (collective.isGather)
      for (int member = collective.firstMember; const int segment : schedule.segmentsOf(collective))
        wholes[segment] = members[member++];
  }

  Step &step;
  const planner::Schedule &schedule;
  Streams streams;
  OpBuilder builder;
  fsdp::MeshOp mesh;
  /// The location of the last call, which the collectives after it share.
  Location loc;
  int callCount = 0;
  bool owesBackward = false;
  bool owesPermit = false;
  /// The present gathered weights and gradient buffer of each segment.
  std::vector<Value> wholes;
  std::vector<Value> buffers;
  /// The pending value of each of the schedule's collectives, and the buffer of each member of a gather.
  std::vector<Value> pending;
  std::vector<Value> members;
  /// The target of each collective that is a move.
  std::vector<Value> copied;
  /// By tensor: the old body's result that has written it last, and its copy in another tier.
  DenseMap<int, Value> latest;
  DenseMap<int, Value> spills;
  DenseMap<Value, Value> results;
  DenseMap<std::pair<Value, Value>, Value> copies;
};

} // namespace

void Step::rewrite(const planner::Plan &plan, Streams newStreams) {
  if (needsSchedule(function))
    StepWriter(*this, planner::Scheduler(graph).run(plan), newStreams).run();
}

} // namespace fsdpc
