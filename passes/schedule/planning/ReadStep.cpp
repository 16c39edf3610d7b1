#include "dialects/compute/Bounds.h"
#include "passes/Passes.h"
#include "passes/analysis/Aliases.h"
#include "passes/schedule/planning/Step.h"
#include "llvm/ADT/StringSet.h"

using namespace mlir;

namespace fsdpc {
namespace {

using Kind = planner::Schedule::Step::Kind;

int64_t staticBytesOf(Type tensor) {
  const auto type = cast<compute::TensorType>(tensor);
  return type.getNumElements() * type.getElementBytes();
}

/// Whether the scheduler moves this collective. All others stay where they are, as barriers.
bool isScheduled(Operation *op) { return isa_and_present<fsdp::AllGatherOp, fsdp::ReduceScatterOp>(op); }

/// Whether an op only yields an address. Such an op is not in the graph, and the writer makes it where it is needed.
bool isAddress(Operation *op) {
  return isView(op) ||
         isa<fsdp::ReadBatchOp, fsdp::ReadBufferOp, fsdp::ReadCountsOp, fsdp::ResidentOp, fsdp::TableOp>(op);
}

/// Whether an op is known to touch no shard and no communicator, so that collectives may run beside it.
bool mayOverlap(Operation *op) {
  return isa<compute::CallOp, fsdp::TallyOp, fsdp::GradientOp, fsdp::WriteBufferOp, fsdp::WriteCountsOp, fsdp::EmitOp>(
             op) ||
         isMemoryEffectFree(op);
}

class StepReader {
public:
  StepReader(Step &step, ModuleOp module) : step(step), graph(step.graph), schedule(step.schedule), bounds(module) {
    const SymbolTable symbols(module);
    for (auto segment : module.getOps<fsdp::SegmentOp>())
      addSegment(segment, symbols);
    if (auto mesh = fsdp::findDeclaration<fsdp::MeshOp>(module)) {
      graph.ranks = mesh.getRanksAttr().getInt();
      graph.shards = mesh.getShardsAttr().getInt();
    }
  }

  llvm::Error run() {
    graph.backwardStart = -1;
    for (Operation &op : *step.function.getBody()) {
      if (const StringRef problem = findProblem(&op); !problem.empty())
        return llvm::createStringError("'" + op.getName().getStringRef() + "' in \"" + step.function.getName() + "\" " +
                                       problem);
      add(&op);
    }
    graph.backwardStart = graph.backwardStart < 0 ? static_cast<int>(graph.calls.size()) : graph.backwardStart;
    schedule.isRecomputed.resize(graph.tensorBytes.size());
    return llvm::Error::success();
  }

private:
  /// Why the graph cannot describe an op, or nothing.
  StringRef findProblem(Operation *op) const {
    if (isa<fsdp::ReadParameterOp>(op))
      return "cannot be scheduled; is the program sharded?";
    if (isScheduled(op) && (!getWait(op) || getWait(op)->getBlock() != op->getBlock()))
      return "must be waited for exactly once";
    // The graph has one version of each segment's weights.
    if (isa<fsdp::OptimizerStepOp>(op) && !step.gathered.empty())
      return "cannot be scheduled after an all-gather; give the update a function of its own";
    return "";
  }

  void add(Operation *op) {
    const int callCount = static_cast<int>(graph.calls.size());
    if (isa<fsdp::BackwardOp>(op))
      graph.backwardStart = callCount;
    else if (isa<fsdp::AllowUpdatesOp>(op))
      graph.firstUpdate = callCount;
    else if (auto buffer = dyn_cast<fsdp::GradientBufferOp>(op))
      addGradientBuffer(buffer);
    else if (auto gather = dyn_cast<fsdp::AllGatherOp>(op))
      addCollective(gather, gather.getSegments(), gather.getOnce());
    else if (auto reduce = dyn_cast<fsdp::ReduceScatterOp>(op))
      addCollective(reduce, reduce.getSegments(), reduce.getOnce());
    else if (auto wait = dyn_cast<fsdp::WaitOp>(op); wait && isScheduled(wait.getPending().getDefiningOp()))
      addWait(wait);
    else if (auto reshard = dyn_cast<fsdp::ReshardOp>(op))
      schedule.steps.push_back({Kind::Reshard, members.lookup(reshard.getGathered())});
    else if (!isAddress(op))
      addCall(op);
  }

  void addSegment(fsdp::SegmentOp op, const SymbolTable &symbols) {
    segmentNumbers[op.getSymNameAttr()] = static_cast<int>(step.segments.size());
    step.segments.push_back(op);
    step.gatheredTypes.push_back(op.getType());
    planner::Segment &segment = graph.segments.emplace_back(op.getSymName().str(), op.getType().getNumElements(),
                                                            op.getType().getElementBytes(), staticBytesOf(op.getType()),
                                                            staticBytesOf(fsdp::getGradientType(op.getType())));
    for (auto [name, offset] : llvm::zip_equal(op.getParameters(), op.getParameterOffsets())) {
      auto parameter = symbols.lookup<fsdp::ParameterOp>(cast<FlatSymbolRefAttr>(name).getAttr());
      const SmallVector<int64_t> shape = parameter.getType().getShape();
      segment.parameters.push_back(
          {{parameter.getSymName().str()}, {shape.begin(), shape.end()}, offset, parameter.getType().getNumElements()});
      if (const ArrayAttr aliases = parameter.getAliasesAttr())
        for (const StringRef alias : aliases.getAsValueRange<StringAttr>())
          segment.parameters.back().names.push_back(alias.str());
      if (const std::optional<StringRef> block = parameter.getBlock())
        blocks.insert(*block);
    }
  }

  int segmentOf(Value whole) const { return segmentNumbers.lookup(fsdp::getSegmentOf(whole).getAttr()); }

  StringRef blockOf(StringRef module) const {
    for (; module.contains('.') && !blocks.contains(module); module = module.rsplit('.').first) {
    }
    return blocks.contains(module) ? module : "";
  }

  void addOperand(Value operand, planner::Call &call) {
    const Value storage = getStorage(operand);
    while (isView(operand.getDefiningOp()))
      operand = operand.getDefiningOp()->getOperand(0);
    if (const auto found = step.tensors.find(storage); found != step.tensors.end())
      call.reads.push_back({found->second, numbers.lookup(operand.getDefiningOp())});
    else if (step.gradientBuffers.contains(storage))
      call.gradients.push_back(step.gradientBuffers.at(storage));
    else if (step.gathered.contains(storage))
      call.weights.push_back(step.gathered.at(storage));
    else if (storage.getDefiningOp<fsdp::ResidentOp>())
      call.residents.push_back(segmentOf(storage));
  }

  void addCall(Operation *op) {
    const auto name = op->getLoc()->findInstanceOf<NameLoc>();
    const StringRef module = name ? name.getName().getValue() : "";
    planner::Call call{op->getName().getStringRef().str(), module.str(), blockOf(module).str(), {}};
    op->walk([&](Operation *user) {
      for (const Value operand : user->getOperands())
        addOperand(operand, call);
    });
    // Segments that one call needs first keep the order in which the function gathers them.
    llvm::sort(call.weights, [&](int a, int b) { return latestMembers.lookup(a) < latestMembers.lookup(b); });
    auto callOp = dyn_cast<compute::CallOp>(op);
    if (callOp) {
      const auto kernel = callOp.getCallee() == kKernelCallee && !callOp.getArguments().empty()
                              ? dyn_cast<StringAttr>(callOp.getArguments()[0])
                              : nullptr;
      // A kernel's name ends in a digest.
      call.name = kernel ? kernel.getValue().rsplit('_').first : callOp.getCallee();
      // A repeat of an earlier call would read the new contents of what has been written since.
      if (std::exchange(hasWrittenState, false))
        for (planner::Call &earlier : graph.calls)
          earlier.isRepeatable = false;
    }
    call.isBarrier = !mayOverlap(op);
    hasWrittenState |= call.isBarrier || isa<fsdp::WriteBufferOp>(op);
    for (const Value result : op->getResults()) {
      if (!isa<compute::TensorType>(result.getType()) || getStorage(result) != result)
        continue;
      call.makes.push_back(step.tensors[result] = static_cast<int>(graph.tensorBytes.size()));
      graph.tensorBytes.push_back(bounds.getMaxBytes(compute::typeOf(result)).value_or(0));
    }
    call.isRepeatable = callOp && call.gradients.empty();
    call.isRepeat = op->hasAttr(kRepeatAttribute);
    schedule.steps.push_back({Kind::Call, numbers[op] = static_cast<int>(graph.calls.size())});
    graph.calls.push_back(std::move(call));
    step.calls.push_back(op);
  }

  void addGradientBuffer(Value buffer) {
    schedule.steps.push_back({Kind::Open, step.gradientBuffers[buffer] = segmentOf(buffer)});
  }

  void addCollective(fsdp::Collective op, ArrayAttr segments, bool isOnce) {
    if (op.getStream() != fsdp::Stream::Compute)
      step.streams = Streams::Overlapped;
    schedule.steps.push_back({Kind::Start, numbers[op] = static_cast<int>(schedule.collectives.size())});
    schedule.collectives.push_back({isa<fsdp::AllGatherOp>(*op), isOnce, static_cast<int>(schedule.members.size()),
                                    static_cast<int>(segments.size())});
    for (auto name : segments.getAsRange<FlatSymbolRefAttr>())
      schedule.members.push_back(segmentNumbers.lookup(name.getAttr()));
  }

  void addWait(fsdp::WaitOp wait) {
    const int number = numbers.lookup(wait.getPending().getDefiningOp());
    schedule.steps.push_back({Kind::Wait, number});
    for (int member = schedule.collectives[number].firstMember; const Value whole : wait.getValues()) {
      const int segment = step.gathered[whole] = schedule.members[member];
      members[whole] = latestMembers[segment] = member++;
      step.gatheredTypes[segment] = whole.getType();
      graph.segments[segment].gatheredBytes = staticBytesOf(whole.getType());
    }
  }

  Step &step;
  planner::Graph &graph;
  planner::Schedule &schedule;
  compute::Bounds bounds;
  bool hasWrittenState = false;
  llvm::StringSet<> blocks;
  DenseMap<StringAttr, int> segmentNumbers;
  /// The number of each call in the graph, and of each collective in the schedule.
  DenseMap<Operation *, int> numbers;
  /// The entry of the schedule's `members` for each gathered value, and for each segment's latest gather.
  DenseMap<Value, int> members;
  DenseMap<int, int> latestMembers;
};

} // namespace

bool Step::needsSchedule(fsdp::FuncOp function) {
  return llvm::any_of(llvm::make_pointer_range(*function.getBody()), isScheduled);
}

llvm::Expected<Step> Step::readFunction(fsdp::FuncOp function) {
  Step step;
  step.function = function;
  if (llvm::Error error = StepReader(step, function->getParentOfType<ModuleOp>()).run())
    return error;
  return step;
}

} // namespace fsdpc
