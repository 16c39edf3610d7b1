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
  StepWriter(Step &step, const planner::Schedule &schedule)
      : step(step), schedule(schedule), builder(OpBuilder::atBlockEnd(step.function.getBody())),
        loc(step.function.getLoc()), wholes(step.segments.size()), buffers(step.segments.size()),
        pending(schedule.collectives.size()), members(schedule.members.size()) {}

  void run() {
    const SmallVector<Operation *> old = llvm::to_vector(llvm::make_pointer_range(*step.function.getBody()));
    owesBackward = llvm::any_of(old, llvm::IsaPred<fsdp::BackwardOp>);
    owesPermit = step.graph.firstUpdate >= 0;
    for (const auto [kind, index] : schedule.steps) {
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

  int segmentOf(Value whole) {
    const auto [entry, isNew] = segmentNumbers.try_emplace(whole);
    if (isNew) {
      const auto isIt = [&](fsdp::SegmentOp each) {
        return each.getSymNameAttr() == fsdp::getSegmentOf(whole).getAttr();
      };
      entry->second = static_cast<int>(llvm::find_if(step.segments, isIt) - step.segments.begin());
    }
    return entry->second;
  }

  /// What now stands for a value of the old body. A view is made again for each copy of its source.
  Value present(Value old) {
    Operation *op = old.getDefiningOp();
    if (isa<compute::CallOp>(op))
      return results.at(old);
    if (isa<fsdp::WaitOp, fsdp::GradientBufferOp>(op))
      return (isa<fsdp::WaitOp>(op) ? wholes : buffers)[segmentOf(old)];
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
    if (isRepeat || number >= step.graph.backwardStart)
      markBackward();
    Operation *old = step.calls[number];
    const auto operands = llvm::map_to_vector(old->getOperands(), [&](Value operand) { return present(operand); });
    Operation *copy = builder.clone(*old);
    copy->setOperands(operands);
    if (isRepeat)
      copy->setDiscardableAttr(kRepeatAttribute, builder.getUnitAttr());
    for (auto [before, after] : llvm::zip_equal(old->getResults(), copy->getResults()))
      if (!isRepeat || schedule.isRecomputed[step.tensors.at(getStorage(before))] != 0)
        results[before] = after;
    loc = old->getLoc();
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
    if (collective.isGather)
      return fsdp::AllGatherOp::create(builder, loc, builder.getType<fsdp::PendingType>(types),
                                       builder.getArrayAttr(names), fsdp::Stream::Gather, nullptr, collective.isOnce)
          ->getResult(0);
    if (std::exchange(owesPermit, false))
      fsdp::AllowUpdatesOp::create(builder, loc);
    return fsdp::ReduceScatterOp::create(builder, loc, fsdp::PendingType::get(builder.getContext(), {}), sent,
                                         builder.getArrayAttr(names), fsdp::Stream::Reduce, collective.isOnce,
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
  OpBuilder builder;
  /// Of the last call.
  Location loc;
  bool owesBackward = false;
  bool owesPermit = false;
  /// By segment.
  std::vector<Value> wholes;
  std::vector<Value> buffers;
  std::vector<Value> pending;
  std::vector<Value> members;
  DenseMap<Value, int> segmentNumbers;
  DenseMap<Value, Value> results;
  DenseMap<std::pair<Value, Value>, Value> copies;
};

} // namespace

void Step::rewrite(const planner::Schedule &other) { StepWriter(*this, other).run(); }

} // namespace fsdpc
