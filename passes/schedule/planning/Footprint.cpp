#include "passes/Passes.h"
#include "passes/analysis/Aliases.h"
#include "passes/analysis/Layout.h"
#include "passes/analysis/Liveness.h"
#include "passes/analysis/Spaces.h"
#include "passes/analysis/Trained.h"
#include "passes/schedule/planning/CallCosts.h"
#include "passes/schedule/planning/Step.h"
#include "schema/Spaces.h"

using namespace mlir;

namespace fsdpc {
namespace {

using planner::Ending;
using planner::Work;

/// On the CPU, beside the machine's figure: the matrix library's packed operands, and what is held for each call,
/// most of which Python's tracing leaves behind.
constexpr int64_t kThreadBytes = 3 << 20;
constexpr int64_t kCallBytes = 64 << 10;
/// For scalars and indices, which no estimate counts.
constexpr int64_t kMinWorkspaceBytes = 256 << 10;
/// Of an element of a rounded copy.
constexpr int64_t kRoundedBytes = 2;
/// Each of three streams has a staging buffer for the disk, and a save or a load holds as much again.
constexpr int64_t kStagingBuffers = 4;

class FootprintFinder {
public:
  FootprintFinder(Step &step, const Setting &setting)
      : step(step), graph(step.graph), footprint(graph.footprint), setting(setting),
        module(step.function->getParentOfType<ModuleOp>()), symbols(module), bounds(module), layout(module) {
    for (auto state : module.getOps<fsdp::StateOp>())
      if (!state.getOnHost())
        states[state.getParameterAttr()].push_back(state);
    for (auto function : module.getOps<fsdp::FuncOp>())
      functions[function.getName()] = function;
  }

  void run() {
    auto guard = fsdp::findDeclaration<fsdp::GuardOp>(module);
    const bool isGuarded = guard && (guard.getMaxGradNorm() || guard.getSkipNonfinite());
    graph.updatesEarly = graph.firstUpdate >= 0 && graph.microBatches == 1 && graph.poolSize == 1 && !isGuarded;
    readsGradientsTwice = isGuarded || graph.firstUpdate < 0;
    addState();
    addInvocations();
    addBuffers();
    llvm::StringMap<int64_t> arenaBytes;
    for (auto function : module.getOps<fsdp::FuncOp>()) {
      if (function.getName() == (isGuarded && !function.getEvaluation() ? "guarded_update" : "update"))
        for (Operation &op : *function.getBody())
          addEnding(&op);
      const compute::Bounds own = function.getBounds();
      for (auto call : function.getOps<compute::CallOp>())
        needWorkspace(workspaceOf(call, own, setting.machine));
      if (function != step.function) {
        const int64_t bytes = placeBuffers(findBuffers(function)).arenaBytes + findCalleeBytes(function, arenaBytes);
        arenaBytes[function.getName()] = bytes;
        footprint.otherArena = std::max(footprint.otherArena, bytes);
      }
      if (!function.getOps<fsdp::OptimizerStepOp>().empty())
        footprint.updateArena = std::max(footprint.updateArena, arenaBytes[function.getName()]);
    }
    // A function that has been staged holds its copies already.
    module.walk([&](fsdp::ScratchOp scratch) {
      footprint.updateArena -= scratch.getExclusive() ? fsdp::countBytes(scratch.getType()) : 0;
    });
    footprint.workspace = setting.workspaceBytes.value_or(footprint.workspace + backupBytes + kMinWorkspaceBytes);
    const int64_t calls = llvm::count_if(graph.calls, [](const planner::Call &call) { return !call.isRepeat; });
    footprint.runtime = setting.machine.runtimeBytes +
                        (setting.machine.isGpu ? 0 : (setting.machine.threads * kThreadBytes) + (calls * kCallBytes));
    if (!setting.machine.isGpu && llvm::is_contained(setting.tiers, planner::kDisk))
      footprint.runtime += kStagingBuffers * schema::kCpuStagingBytes;
  }

private:
  void needWorkspace(int64_t bytes) { footprint.workspace = std::max(footprint.workspace, bytes); }

  /// Adds the state that does not lie like the parameter's elements, and returns the bytes of the rest for each
  /// element. Any step may come to set any of it.
  int64_t addStateOf(fsdp::ParameterOp parameter) {
    int64_t bytes = 0;
    for (auto state : states.lookup(FlatSymbolRefAttr::get(parameter))) {
      const compute::TensorType type = state.getType();
      const int64_t part = std::min(type.getNumElements(), state.getSplit() ? state.getSplitAttr()[0] : INT64_MAX);
      if (layout.shareOf(state, parameter) == Layout::Share::Elements)
        bytes += type.getElementBytes();
      else
        footprint.optimizer += planner::aligned(part * type.getElementBytes());
    }
    return bytes;
  }

  void addState() {
    DenseSet<fsdp::ParameterOp> trained;
    trained.insert_range(findTrained(module));
    const bool isResident = fsdp::findDeclaration<fsdp::MeshOp>(module).getResident();
    for (auto [op, segment] : llvm::zip_equal(step.segments, graph.segments)) {
      const int64_t shard = segment.elements / graph.shardsOf(segment);
      const int64_t roundedBytes = op.getRounded() ? kRoundedBytes : 0;
      int64_t ofFullestRank = 0;
      int64_t widest = 0;
      bool hasGradients = false;
      const planner::Footprint before = footprint;
      auto &[weights, gradient, state] = segment.movable;
      for (auto name : op.getParameters().getAsRange<FlatSymbolRefAttr>()) {
        auto parameter = symbols.lookup<fsdp::ParameterOp>(name.getAttr());
        if (!trained.contains(parameter) && !parameter->hasAttr(kHasStateAttribute))
          continue;
        const int64_t elements = parameter.getSlabType().getNumElements();
        const int64_t bytes = addStateOf(parameter);
        ofFullestRank += std::min(elements, shard) * bytes;
        widest = std::max(widest, bytes);
        hasGradients = true;
        if (!trained.contains(parameter))
          continue;
        weights.readBytes = weights.writtenBytes += elements * segment.elementBytes / graph.shardsOf(segment);
        state.readBytes = state.writtenBytes += elements * bytes / graph.shardsOf(segment);
        segment.updateBytes += elements * ((2 * (bytes + segment.elementBytes)) + roundedBytes +
                                           (segment.gradientBytes / std::max<int64_t>(segment.elements, 1)));
      }
      footprint.weights += planner::aligned((isResident ? segment.elements : shard) * segment.elementBytes);
      footprint.rounded += planner::aligned((isResident ? segment.elements : shard) * roundedBytes);
      footprint.optimizer += std::min(ofFullestRank, shard * widest);
      footprint.gradients += hasGradients && !graph.updatesEarly ? segment.gradientBytes / graph.shardsOf(segment) : 0;
      weights.bytes = isResident || op.getRounded() ? 0 : footprint.weights - before.weights;
      state.bytes = footprint.optimizer - before.optimizer;
      gradient.bytes = footprint.gradients - before.gradients;
      gradient.readBytes = segment.updateBytes > 0 ? gradient.bytes * (readsGradientsTwice ? 2 : 1) : 0;
    }
  }

  void addInvocations() {
    const Spaces spaces(module);
    DenseMap<Operation *, int> numbers;
    for (auto [number, segment] : llvm::enumerate(step.segments))
      numbers[segment] = static_cast<int>(number);
    module.walk([&](fsdp::InvokeOp invoke) {
      std::vector<planner::StoredOperand> operands;
      for (const Value tensor : invoke.getTensors()) {
        const std::optional<fsdp::Stored> stored = findStored(tensor);
        if (!stored || stored->slot == fsdp::Slot::Rounded)
          continue;
        const planner::Store ofParameter = stored->slot == fsdp::Slot::Weights ? planner::kWeights : planner::kGradient;
        operands.push_back({numbers.lookup(spaces.segmentOf(*stored)),
                            stored->slot == fsdp::Slot::State ? planner::kOptimizerState : ofParameter,
                            fsdp::countBytes(tensor.getType())});
      }
      if (!operands.empty())
        graph.invocations.push_back(std::move(operands));
    });
  }

  void addBuffers() {
    const auto bytesOf = [&](compute::TensorType type) { return bounds.getMaxBytes(type).value_or(0); };
    for (auto buffer : module.getOps<fsdp::BufferOp>())
      footprint.buffers += bytesOf(buffer.getType());
    // A pool's ranks also hold the micro-batch that they work on together.
    const int64_t batches = (setting.machine.isGpu ? 1 : setting.microBatches) + (graph.poolSize > 1 ? 1 : 0);
    for (auto input : module.getOps<fsdp::InputOp>())
      footprint.buffers += bytesOf(input.getType()) * batches;
    // A step keeps a copy of each, to put back if it fails or is skipped.
    for (auto write : step.function.getOps<fsdp::WriteBufferOp>())
      backupBytes += (graph.poolSize > 1 ? 5 : 3) * std::max<int64_t>(bytesOf(write.getValue().getType()), 256);
  }

  /// A rank's share of one size, over the segments that an op names.
  double bytesIn(fsdp::ShardUser op, int64_t planner::Segment::*bytesOf) const {
    const ArrayAttr names = op.getSegmentsAttr();
    const DenseSet<Attribute> named = names ? DenseSet<Attribute>(names.begin(), names.end()) : DenseSet<Attribute>();
    int64_t bytes = 0;
    for (auto [declaration, segment] : llvm::zip_equal(step.segments, graph.segments))
      bytes += named.contains(FlatSymbolRefAttr::get(declaration)) ? segment.*bytesOf / graph.shardsOf(segment) : 0;
    return static_cast<double>(bytes);
  }

  void addEnding(Operation *op) {
    const auto add = [&](const char *name, double bytes, Work::Kind work) {
      graph.endings.push_back({Ending::Kind::Compute, name, {work, bytes}});
    };
    if (auto asynchronous = dyn_cast<fsdp::Asynchronous>(op))
      addAsynchronous(asynchronous);
    else if (auto measure = dyn_cast<fsdp::GradientSquaresOp>(op))
      add("gradient norm", bytesIn(measure, &planner::Segment::gradientBytes), Work::Kind::Streaming);
    else if (auto update = dyn_cast<fsdp::OptimizerStepOp>(op); update && !graph.updatesEarly)
      add("update", bytesIn(update, &planner::Segment::updateBytes), Work::Kind::Update);
    else if (auto invoke = dyn_cast<fsdp::InvokeOp>(op))
      addRules(functions.lookup(invoke.getCallee()));
  }

  void addAsynchronous(fsdp::Asynchronous op) {
    const Ending::Kind ofCollective =
        op.getCommunicator() == fsdp::Communicator::Gathers ? Ending::Kind::Gather : Ending::Kind::Sum;
    graph.endings.push_back({op.getCommunicator() == fsdp::Communicator::None ? Ending::Kind::Compute : ofCollective,
                             op.getLabel(),
                             {Work::Kind::Streaming, static_cast<double>(op.getMovedBytes())}});
  }

  /// Between two collectives, the rules take as long as a rank's share of the parts and the busiest owner's work.
  void addRules(fsdp::FuncOp function) {
    Work shared;
    std::map<uint64_t, Work> byOwner;
    const auto endPhase = [&] {
      const auto busiest = std::ranges::max_element(
          byOwner, {}, [](const auto &each) { return std::pair(each.second.flops, each.second.bytes); });
      if (shared.bytes > 0)
        graph.endings.push_back({Ending::Kind::Compute, "update", std::exchange(shared, {})});
      if (busiest != byOwner.end())
        graph.endings.push_back({Ending::Kind::Compute, "update of whole tensors", busiest->second});
      byOwner.clear();
    };
    for (Operation &op : *function.getBody()) {
      if (auto invoke = dyn_cast<fsdp::InvokeOp>(op)) {
        addWork(invoke, invoke.getRank() ? byOwner[invoke.getRankAttr().getInt()] : shared);
      } else if (auto asynchronous = dyn_cast<fsdp::Asynchronous>(op); asynchronous && !isa<fsdp::CopyOp>(op)) {
        endPhase();
        addAsynchronous(asynchronous);
        // Each whole tensor goes to one owner, or comes from one, and the owners work at the same time.
        if (asynchronous.getCommunicator() == fsdp::Communicator::Gathers)
          graph.endings.back().work.bytes /= static_cast<double>(graph.shards);
      }
    }
    endPhase();
  }

  void addWork(fsdp::InvokeOp invoke, Work &sum) {
    fsdp::FuncOp callee = functions.lookup(invoke.getCallee());
    const compute::Bounds own = callee.getBounds();
    const DenseI64ArrayAttr part = invoke.getPartAttr();
    const double share =
        part ? static_cast<double>(part[0]) / static_cast<double>(graph.shards * callee.getMaxPartAttr().getInt()) : 1;
    for (auto call : callee.getOps<compute::CallOp>()) {
      Work work = workOf(call, own, setting.machine.isGpu);
      const bool isMatmul = work.flops > 0;
      work.bytes = sum.bytes + (work.bytes * share);
      work.flops = sum.flops + (work.flops * share);
      if (isMatmul)
        sum = work;
      sum.bytes = work.bytes;
    }
  }

  Step &step;
  planner::Graph &graph;
  planner::Footprint &footprint;
  const Setting &setting;
  ModuleOp module;
  SymbolTable symbols;
  compute::Bounds bounds;
  Layout layout;
  /// By parameter.
  DenseMap<Attribute, SmallVector<fsdp::StateOp>> states;
  llvm::StringMap<fsdp::FuncOp> functions;
  int64_t backupBytes = 0;
  /// Whether a step may take the gradient's norm before it updates.
  bool readsGradientsTwice = false;
};

} // namespace

void addFootprint(Step &step, const Setting &setting) { FootprintFinder(step, setting).run(); }

} // namespace fsdpc
