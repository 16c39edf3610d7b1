#include "passes/schedule/planning/Step.h"

#include "passes/Passes.h"
#include "passes/analysis/Spaces.h"
#include "passes/schedule/planning/CallCosts.h"
#include "planner/Sizes.h"

using namespace mlir;

namespace fsdpc {

llvm::Expected<Setting> Setting::parse(const PlanScheduleOptions &options, bool isGpu) {
  const auto [microBatches, threads] = std::pair(options.microBatches, options.threads);
  constexpr int64_t kMaxCount = 1 << 20;
  if (microBatches < 1 || microBatches > kMaxCount)
    return llvm::createStringError("the number of micro-batches must be from 1 to " + Twine(kMaxCount) + ", not " +
                                   Twine(microBatches));
  if (threads < 0 || threads > kMaxCount)
    return llvm::createStringError("the number of threads must be from 1 to " + Twine(kMaxCount) + ", not " +
                                   Twine(threads));
  if (options.busyRanks < 0)
    return llvm::createStringError("the number of busy ranks must be from 1, not " + Twine(options.busyRanks));
  Setting setting{{}, microBatches, std::nullopt, {}, options.busyRanks};
  if (llvm::Error error = planner::Machine::load(options.machine, isGpu).moveInto(setting.machine))
    return error;
  if (setting.machine.isGpu != isGpu)
    return llvm::createStringError("the machine '" + setting.machine.name + "' is not one for the target " +
                                   (isGpu ? "cuda" : "cpu"));
  setting.machine.useThreads(threads);
  if (!options.workspace.empty())
    if (llvm::Error error = planner::parseBytes(options.workspace, "the workspace").moveInto(setting.workspaceBytes))
      return error;
  llvm::Expected<OffloadTargets> targets = OffloadTargets::parse(options.offloadTo);
  if (!targets)
    return targets.takeError();
  for (const fsdp::Space space : targets->spaces)
    setting.tiers.push_back(static_cast<planner::Tier>(space));
  return setting;
}

llvm::Expected<Step> Step::readMicroBatch(ModuleOp module) {
  fsdp::FuncOp found;
  for (auto function : module.getOps<fsdp::FuncOp>())
    if (function.getName() == "micro_batch" && std::exchange(found, function))
      return llvm::createStringError("the program has several variants; run --fsdp-select-variant first");
  if (!found || !fsdp::findDeclaration<fsdp::MeshOp>(module))
    return llvm::createStringError("a plan needs a mesh and a function \"micro_batch\"");
  return readFunction(found);
}

llvm::Expected<Step> Step::read(ModuleOp module, const Setting &setting) {
  llvm::Expected<Step> step = readMicroBatch(module);
  if (!step)
    return step;
  const auto bounds = compute::Bounds::typicalOf(module);
  for (auto [op, call] : llvm::zip_equal(step->calls, step->graph.calls)) {
    if (auto callOp = dyn_cast<compute::CallOp>(op))
      call.work = workOf(callOp, bounds, setting.machine.isGpu);
    if (call.startsShuffle >= 0)
      step->graph.shuffles[call.startsShuffle] = describeShuffle(cast<fsdp::Asynchronous>(op), bounds);
  }
  planner::Graph &graph = step->graph;
  graph.busyRanks = setting.busyRanks > 0 ? std::min(setting.busyRanks, graph.ranks) : graph.ranks;
  graph.microBatches = (step->function.getEvaluation() ? 1 : setting.microBatches) * graph.busyRanksInPool();
  addFootprint(*step, setting);
  return step;
}

LogicalResult forEachStep(ModuleOp module, function_ref<void(Step &)> visit) {
  for (auto function : module.getOps<fsdp::FuncOp>()) {
    if (!Step::needsSchedule(function))
      continue;
    llvm::Expected<Step> step = Step::readFunction(function);
    if (!step)
      return emitError(function.getLoc(), llvm::toString(step.takeError()));
    visit(*step);
  }
  return success();
}

LogicalResult replanSerialSteps(ModuleOp module, Streams newStreams,
                                function_ref<void(const planner::Graph &, planner::Plan &)> choose) {
  return forEachStep(module, [&](Step &step) {
    if (step.streams != Streams::Serial)
      return;
    planner::Plan plan = planner::serialPlanOf(step.graph, step.schedule);
    choose(step.graph, plan);
    step.rewrite(plan, newStreams);
  });
}

} // namespace fsdpc
