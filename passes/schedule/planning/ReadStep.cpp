#include "dialects/compute/Bounds.h"
#include "passes/Passes.h"
#include "passes/analysis/Aliases.h"
#include "passes/analysis/SegmentBuckets.h"
#include "passes/analysis/Spaces.h"
#include "passes/schedule/planning/Step.h"
#include "llvm/ADT/StringSet.h"

using namespace mlir;

namespace fsdpc {
namespace {

using Kind = planner::Schedule::Step::Kind;

int64_t staticBytesOf(Type tensor) { return fsdp::countBytes(tensor); }

/// The bucket to which an op belongs. The scheduler moves those; all other asynchronous ops stay, as barriers.
std::optional<SegmentBucket> findBucket(Operation *op) {
  auto asynchronous = dyn_cast_if_present<fsdp::Asynchronous>(op);
  return asynchronous ? matchBucket(asynchronous) : std::nullopt;
}

/// The copy of an activation to another tier or back that an op is, or null.
fsdp::CopyOp findMove(Operation *op) {
  auto copy = dyn_cast_if_present<fsdp::CopyOp>(op);
  if (!copy || copy.getSources().size() != 1 || copy.getAfter() || copy.getWhen())
    return nullptr;
  const Value source = copy.getSources()[0];
  const Value target = copy.getTargets()[0];
  const bool isMove = findSpill(source) ? source.getDefiningOp<fsdp::ScratchOp>() != nullptr
                                        : findSpill(target) && source.getDefiningOp<compute::CallOp>();
  return isMove && target.getDefiningOp<fsdp::ScratchOp>() ? copy : nullptr;
}

/// Whether an op only names memory. Such an op is not in the graph, and the writer makes it where it is needed.
bool isAddress(Operation *op) {
  auto buffer = dyn_cast<fsdp::SegmentBuffer>(op);
  return isView(op) || isa<fsdp::Address, fsdp::WeightBufferOp>(op) || (buffer && buffer.getKept()) ||
         (isa<fsdp::ScratchOp>(op) && llvm::any_of(op->getUsers(), findMove));
}

/// Whether an op is known to touch no shard, and to race for no communicator, so that collectives may run beside it.
bool mayOverlap(Operation *op) {
  if (auto wait = dyn_cast<fsdp::WaitOp>(op); isa_and_present<fsdp::ExchangeOp, fsdp::ShuffleOp, fsdp::DispatchOp>(
          wait ? wait.getPending().getDefiningOp() : op))
    return true;
  const auto isShard = [](Value operand) { return findStored(operand) && !fsdp::getSegmentOf(getStorage(operand)); };
  return (op->hasTrait<trait::Local>() || isMemoryEffectFree(op)) && llvm::none_of(op->getOperands(), isShard);
}

class StepReader {
public:
  StepReader(Step &step, ModuleOp module) : step(step), graph(step.graph), schedule(step.schedule), bounds(module) {
    const SymbolTable symbols(module);
    for (auto segment : module.getOps<fsdp::SegmentOp>())
      addSegment(segment, symbols);
    graph.isGpu = targetsCuda(module);
    if (auto mesh = fsdp::findDeclaration<fsdp::MeshOp>(module)) {
      graph.ranks = mesh.getRanks();
      graph.shards = mesh.getShards();
      graph.poolSize = mesh.getPoolSize();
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
    for (const planner::Segment &segment : graph.segments)
      schedule.places.push_back(segment.declared);
    return llvm::Error::success();
  }

private:
  /// Why the graph cannot describe an op, or nothing.
  StringRef findProblem(Operation *op) const {
    if (isa<fsdp::ReadParameterOp>(op))
      return "cannot be scheduled; is the program sharded?";
    if (isa<fsdp::Asynchronous>(op) && (!getWait(op) || getWait(op)->getBlock() != op->getBlock()))
      return "must be waited for exactly once";
    // The writer makes these buffers anew for each bucket.
    const auto isUngathered = [&](Value operand) {
      const Value storage = getStorage(operand);
      return storage.getDefiningOp<fsdp::SegmentBuffer>() && !step.gathered.contains(storage) &&
             !step.gradientBuffers.contains(storage);
    };
    if (!isView(op) && llvm::any_of(op->getOperands(), isUngathered) && !findBucket(op))
      return "cannot be scheduled: it takes an accumulator, or a weight buffer that no bucket has filled";
    if (auto move = findMove(op); move && findSpill(move.getSources()[0]) && !step.moved.contains(move.getSources()[0]))
      return "cannot be scheduled: it reads a buffer that no copy has filled";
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
    else if (isAddress(op))
      return;
    else if (auto buffer = dyn_cast<fsdp::GradientBufferOp>(op))
      addGradientBuffer(buffer);
    else if (const std::optional<SegmentBucket> started = findBucket(op))
      addBucket(cast<fsdp::Asynchronous>(op), *started);
    else if (auto wait = dyn_cast<fsdp::WaitOp>(op); wait && findBucket(wait.getPending().getDefiningOp()))
      addWait(getAwaited(wait).front());
    else if (auto move = findMove(op))
      addMove(move);
    else if (wait && findMove(wait.getPending().getDefiningOp()))
      schedule.steps.push_back({Kind::Wait, numbers.lookup(wait.getPending().getDefiningOp())});
    else if (auto reshard = dyn_cast<fsdp::ReshardOp>(op))
      schedule.steps.push_back({Kind::Reshard, members.lookup(reshard.getGathered())});
    else
      addCall(op);
  }

  void addSegment(fsdp::SegmentOp op, const SymbolTable &symbols) {
    segmentNumbers[op.getSymNameAttr()] = static_cast<int>(step.segments.size());
    step.segments.push_back(op);
    step.gatheredTypes.push_back(op.getType());
    planner::Segment &segment = graph.segments.emplace_back(op.getSymName().str(), op.getType().getNumElements(),
                                                            op.getType().getElementBytes(), staticBytesOf(op.getType()),
                                                            staticBytesOf(fsdp::getGradientType(op.getType())));
    segment.declared = {{static_cast<planner::Tier>(op.getWeightsIn()), static_cast<planner::Tier>(op.getGradientIn()),
                         static_cast<planner::Tier>(op.getStateIn())},
                        op.getUpdatesOnHost()};
    segment.slabAxis = static_cast<int>(fsdp::axisNamed(op.getSlabAxis().value_or("")).value_or(schema::Axis::Replica));
    if (op.getSlabAxis() == fsdp::kExpertAxis)
      segment.slabStride = step.graph.poolSize;
    for (auto [name, offset] : llvm::zip_equal(op.getParameters(), op.getParameterOffsets())) {
      auto parameter = symbols.lookup<fsdp::ParameterOp>(cast<FlatSymbolRefAttr>(name).getAttr());
      const SmallVector<int64_t> shape = parameter.getType().getShape();
      segment.parameters.push_back({{parameter.getSymName().str()},
                                    {shape.begin(), shape.end()},
                                    offset,
                                    parameter.getSlabType().getNumElements()});
      segment.slabs = static_cast<int64_t>(parameter.getSlabs().value_or(1));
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
    operand = skipViews(operand);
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
    // An asynchronous op holds its operands until its wait.
    for (const fsdp::Asynchronous awaited : getAwaited(op))
      for (const Value operand : awaited->getOperands())
        addOperand(operand, call);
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
    hasWrittenState |= call.isBarrier || op->hasTrait<trait::Overwrites>();
    const bool shuffles = addShuffle(op, call);
    for (const Value result : op->getResults()) {
      if (shuffles || !isa<compute::TensorType>(result.getType()) || getStorage(result) != result)
        continue;
      call.makes.push_back(step.tensors[result] = static_cast<int>(graph.tensorBytes.size()));
      graph.tensorBytes.push_back(bounds.getMaxBytes(compute::typeOf(result)).value_or(0));
    }
    for (const Value destination : callOp ? ValueRange(callOp.getDestinations()) : ValueRange())
      if (const auto found = step.tensors.find(getStorage(destination)); found != step.tensors.end())
        if (bounds.getMaxBytes(compute::typeOf(destination)) != graph.tensorBytes[found->second])
          graph.immovable.push_back(found->second);
    call.isOperator = callOp != nullptr;
    call.isRepeatable = shuffles || (callOp && !callOp.getBindsAttr() && call.gradients.empty());
    call.isRepeat = op->hasAttr(kRepeatAttribute);
    schedule.steps.push_back({Kind::Call, numbers[op] = static_cast<int>(graph.calls.size())});
    graph.calls.push_back(std::move(call));
    step.calls.push_back(op);
  }

  /// A shuffle's result takes memory from its start, and its wait is the last to write it. So backward can repeat the
  /// two as it does any other calls.
  bool addShuffle(Operation *op, planner::Call &call) {
    auto wait = dyn_cast<fsdp::WaitOp>(op);
    Operation *start = wait ? wait.getPending().getDefiningOp() : op;
    if (!isa_and_present<fsdp::ShuffleOp, fsdp::DispatchOp>(start))
      return false;
    const Value pending = start->getResult(0);
    call.name = (wait ? "waiting for: " : "") + cast<fsdp::Asynchronous>(start).getLabel();
    if (wait) {
      step.tensors[wait.getResult(0)] = step.tensors.lookup(pending);
      call.awaitsShuffle = graph.calls[numbers.lookup(start)].startsShuffle;
      return true;
    }
    call.makes.push_back(step.tensors[pending] = static_cast<int>(graph.tensorBytes.size()));
    graph.tensorBytes.push_back(bounds.getMaxBytes(compute::typeOf(getWait(op).getResult(0))).value_or(0));
    call.startsShuffle = static_cast<int>(graph.shuffles.size());
    graph.shuffles.emplace_back();
    return true;
  }

  void addGradientBuffer(Value buffer) {
    schedule.steps.push_back({Kind::Open, step.gradientBuffers[buffer] = segmentOf(buffer)});
  }

  /// A bucket starts with the first of its ops.
  void addBucket(fsdp::Asynchronous op, const SegmentBucket &bucket) {
    if (op.getAfter())
      return;
    if (bucket.options.stream != fsdp::Stream::Compute)
      step.streams = Streams::Overlapped;
    schedule.steps.push_back({Kind::Start, numbers[op] = static_cast<int>(schedule.collectives.size())});
    schedule.collectives.push_back({bucket.isGather, bucket.options.isOnce, static_cast<int>(schedule.members.size()),
                                    static_cast<int>(bucket.buffers.size())});
    for (const Value buffer : bucket.buffers)
      schedule.members.push_back(segmentOf(buffer));
  }

  /// What comes back is the graph's same tensor, from the same writer.
  void addMove(fsdp::CopyOp copy) {
    const Value source = copy.getSources()[0];
    const Value target = copy.getTargets()[0];
    auto spill = findSpill(source);
    const Value original = spill ? step.moved.at(source) : source;
    const int tensor = step.tensors.lookup(getStorage(original));
    const int writer = numbers.lookup(original.getDefiningOp());
    step.moved[target] = original;
    step.tensors[target] = tensor;
    numbers[target.getDefiningOp()] = writer;
    step.streams = Streams::Overlapped;
    schedule.steps.push_back({Kind::Start, numbers[copy] = static_cast<int>(schedule.collectives.size())});
    schedule.collectives.push_back(
        {.isGather = spill != nullptr,
         .tensor = tensor,
         .tier = static_cast<planner::Tier>((spill ? spill : findSpill(target)).getSpace())});
  }

  void addWait(fsdp::Asynchronous first) {
    const int number = numbers.lookup(first);
    schedule.steps.push_back({Kind::Wait, number});
    const std::optional<SegmentBucket> bucket = matchBucket(first);
    if (!bucket->isGather)
      return;
    for (int member = schedule.collectives[number].firstMember; const Value whole : bucket->buffers) {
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
  return llvm::any_of(*function.getBody(), [](Operation &op) { return findBucket(&op).has_value(); });
}

llvm::Expected<Step> Step::readFunction(fsdp::FuncOp function) {
  Step step;
  step.function = function;
  if (llvm::Error error = StepReader(step, function->getParentOfType<ModuleOp>()).run())
    return error;
  return step;
}

} // namespace fsdpc
