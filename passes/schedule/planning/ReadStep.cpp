#include "passes/Passes.h"
#include "passes/analysis/Aliases.h"
#include "passes/analysis/Layout.h"
#include "passes/schedule/planning/CallCosts.h"
#include "passes/schedule/planning/Step.h"
#include "planner/Sizes.h"
#include "llvm/ADT/StringSet.h"

using namespace mlir;

namespace fsdpc {
namespace {

using Kind = planner::Schedule::Step::Kind;

int64_t bytesOf(Type tensor) {
  const auto type = cast<compute::TensorType>(tensor);
  return type.getNumElements() * type.getElementBytes();
}

class StepReader {
public:
  StepReader(Step &step, ModuleOp module, bool isGpu)
      : step(step), graph(step.graph), schedule(step.schedule), bounds(module), isGpu(isGpu) {
    const SymbolTable symbols(module);
    for (auto segment : module.getOps<fsdp::SegmentOp>())
      addSegment(segment, symbols);
    graph.backwardStart = -1;
  }

  /// Returns whether the op is one that a micro-batch has.
  bool add(Operation *op) {
    const int callCount = static_cast<int>(graph.calls.size());
    if (isa<compute::CallOp, fsdp::TallyOp, fsdp::GradientOp, fsdp::WriteBufferOp>(op))
      addCall(op);
    else if (isa<fsdp::BackwardOp>(op))
      graph.backwardStart = callCount;
    else if (isa<fsdp::AllowUpdatesOp>(op))
      graph.firstUpdate = callCount;
    else if (auto buffer = dyn_cast<fsdp::GradientBufferOp>(op))
      schedule.steps.push_back({Kind::Open, segmentOf(buffer)});
    else if (auto gather = dyn_cast<fsdp::AllGatherOp>(op))
      addCollective(op, gather.getSegments(), gather.getOnce());
    else if (auto reduce = dyn_cast<fsdp::ReduceScatterOp>(op))
      addCollective(op, reduce.getSegments(), reduce.getOnce());
    else if (auto wait = dyn_cast<fsdp::WaitOp>(op))
      addWait(wait);
    else if (auto reshard = dyn_cast<fsdp::ReshardOp>(op))
      schedule.steps.push_back({Kind::Reshard, members.lookup(reshard.getGathered())});
    else
      return isView(op) ||
             isa<fsdp::ReadBatchOp, fsdp::ReadBufferOp, fsdp::ReadCountsOp, fsdp::ResidentOp, fsdp::TableOp>(op);
    return true;
  }

private:
  void addSegment(fsdp::SegmentOp op, const SymbolTable &symbols) {
    segmentNumbers[op.getSymNameAttr()] = static_cast<int>(step.segments.size());
    step.segments.push_back(op);
    step.gatheredTypes.push_back(op.getType());
    planner::Segment &segment = graph.segments.emplace_back(op.getSymName().str(), op.getType().getNumElements(),
                                                            op.getType().getElementBytes(), bytesOf(op.getType()),
                                                            bytesOf(fsdp::getGradientType(op.getType())));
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
    else if (storage.getDefiningOp<fsdp::GradientBufferOp>())
      call.gradients.push_back(segmentOf(storage));
    else if (fsdp::getGatherOf(storage))
      call.weights.push_back(segmentOf(storage));
    else if (storage.getDefiningOp<fsdp::ResidentOp>())
      call.residents.push_back(segmentOf(storage));
  }

  void addCall(Operation *op) {
    const auto name = op->getLoc()->findInstanceOf<NameLoc>();
    const StringRef module = name ? name.getName().getValue() : "";
    planner::Call call{op->getName().getStringRef().str(), module.str(), blockOf(module).str(), {}};
    for (const Value operand : op->getOperands())
      addOperand(operand, call);
    auto callOp = dyn_cast<compute::CallOp>(op);
    if (callOp) {
      const auto kernel = callOp.getCallee() == kKernelCallee && !callOp.getArguments().empty()
                              ? dyn_cast<StringAttr>(callOp.getArguments()[0])
                              : nullptr;
      // A kernel's name ends in a digest.
      call.name = kernel ? kernel.getValue().rsplit('_').first : callOp.getCallee();
      call.work = workOf(callOp, bounds, isGpu);
      // A repeat would read the buffer's new contents.
      if (hasWrittenBuffer)
        for (planner::Call &earlier : graph.calls)
          earlier.isRepeatable = false;
    }
    hasWrittenBuffer = isa<fsdp::WriteBufferOp>(op) || (hasWrittenBuffer && !callOp);
    for (const Value result : op->getResults()) {
      if (getStorage(result) != result)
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

  void addCollective(Operation *op, ArrayAttr segments, bool isOnce) {
    schedule.steps.push_back({Kind::Start, numbers[op] = static_cast<int>(schedule.collectives.size())});
    schedule.collectives.push_back({isa<fsdp::AllGatherOp>(op), isOnce, static_cast<int>(schedule.members.size()),
                                    static_cast<int>(segments.size())});
    for (auto name : segments.getAsRange<FlatSymbolRefAttr>())
      schedule.members.push_back(segmentNumbers.lookup(name.getAttr()));
  }

  void addWait(fsdp::WaitOp wait) {
    const int number = numbers.lookup(wait.getPending().getDefiningOp());
    schedule.steps.push_back({Kind::Wait, number});
    for (int member = schedule.collectives[number].firstMember; const Value whole : wait.getValues()) {
      members[whole] = member++;
      step.gatheredTypes[segmentOf(whole)] = whole.getType();
      graph.segments[segmentOf(whole)].gatheredBytes = bytesOf(whole.getType());
    }
  }

  Step &step;
  planner::Graph &graph;
  planner::Schedule &schedule;
  compute::Bounds bounds;
  bool isGpu;
  bool hasWrittenBuffer = false;
  llvm::StringSet<> blocks;
  DenseMap<StringAttr, int> segmentNumbers;
  /// Of calls and of collectives.
  DenseMap<Operation *, int> numbers;
  DenseMap<Value, int> members;
};

} // namespace

llvm::Expected<Setting> Setting::parse(StringRef machine, bool isGpu, int64_t microBatches, int64_t threads,
                                       StringRef workspace) {
  constexpr int64_t kMost = 1 << 20;
  if (microBatches < 1 || microBatches > kMost)
    return llvm::createStringError("the number of micro-batches must be from 1 to " + Twine(kMost) + ", not " +
                                   Twine(microBatches));
  if (threads < 0 || threads > kMost)
    return llvm::createStringError("the number of threads must be from 1 to " + Twine(kMost) + ", not " +
                                   Twine(threads));
  Setting setting{{}, microBatches, std::nullopt};
  if (llvm::Error error = planner::Machine::load(machine, isGpu).moveInto(setting.machine))
    return error;
  if (setting.machine.isGpu != isGpu)
    return llvm::createStringError("the machine '" + setting.machine.name + "' is not one for the target " +
                                   (isGpu ? "cuda" : "cpu"));
  setting.machine.useThreads(threads);
  if (!workspace.empty())
    if (llvm::Error error = planner::parseBytes(workspace, "the workspace").moveInto(setting.workspaceBytes))
      return error;
  return setting;
}

llvm::Expected<Step> Step::read(ModuleOp module, const Setting &setting) {
  Step step;
  for (auto function : module.getOps<fsdp::FuncOp>())
    if (function.getName() == "micro_batch" && std::exchange(step.function, function))
      return llvm::createStringError("the program has several variants; run --fsdp-select-variant first");
  auto mesh = fsdp::findDeclaration<fsdp::MeshOp>(module);
  if (!step.function || !mesh)
    return llvm::createStringError("a plan needs a mesh and a function \"micro_batch\"");
  StepReader reader(step, module, setting.machine.isGpu);
  for (Operation &op : *step.function.getBody())
    if (!reader.add(&op))
      return llvm::createStringError("'" + op.getName().getStringRef() +
                                     "' cannot be planned; is the program sharded?");

  planner::Graph &graph = step.graph;
  graph.backwardStart = graph.backwardStart < 0 ? static_cast<int>(graph.calls.size()) : graph.backwardStart;
  graph.ranks = mesh.getRanksAttr().getInt();
  graph.shards = mesh.getShardsAttr().getInt();
  graph.microBatches = step.function.getEvaluation() ? 1 : setting.microBatches;
  step.schedule.isRecomputed.resize(graph.tensorBytes.size());
  addFootprint(step, setting);
  return step;
}

} // namespace fsdpc
