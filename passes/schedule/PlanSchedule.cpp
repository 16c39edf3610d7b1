#include "mlir/IR/Verifier.h"
#include "passes/Passes.h"
#include "passes/schedule/planning/Constraints.h"
#include "planner/Search.h"
#include "planner/Sizes.h"

using namespace mlir;

namespace fsdpc {

#define GEN_PASS_DEF_PLANSCHEDULE
#include "passes/Passes.h.inc"

namespace {

std::string adviceFor(const planner::Graph &graph, ArrayRef<planner::Tier> tiers) {
  std::string smaller = "More ranks shrink the state, and smaller batches the activations";
  if (llvm::is_contained(tiers, planner::kDisk))
    return smaller;
  return smaller + ". Offloading to " + (graph.isGpu && tiers.empty() ? "the host or " : "") +
         "a folder makes room too";
}

llvm::Error refuse(int64_t budget, int64_t minimum, const planner::Graph &graph, const planner::Space &space,
                   const planner::Plan &smallest) {
  std::string text = "a memory budget of " + planner::formatBytes(budget) +
                     " cannot be met; the smallest that can is " + planner::formatBytes(minimum) + " (" +
                     std::to_string(minimum) + " bytes), which holds on each rank:";
  for (const auto &[name, bytes] : planner::describePeak(graph, planner::Scheduler(graph).run(smallest)))
    if (bytes > 0)
      text += "\n  " + name + ": " + planner::formatBytes(bytes);
  return llvm::createStringError(text + "\n" + adviceFor(graph, space.offloading.tiers));
}

struct PlanSchedulePass : impl::PlanScheduleBase<PlanSchedulePass> {
  using Base::Base;

  void runOnOperation() override {
    const bool isConstrained = !memoryBudget.empty() || !pins.empty();
    // All functions share one arena, so the others come first, and take little of it where the user limits memory.
    const planner::Defaults defaults{reshardAfterForward, memoryBudget.empty() ? prefetch.getValue() : 0,
                                     isConstrained ? 0 : bucketBytes.getValue()};
    const auto applyDefaults = [&](Step &step) {
      if (!isConstrained || step.function.getName() != "micro_batch")
        step.rewrite(planner::defaultPlan(step.graph, defaults), Streams::Overlapped);
    };
    if (failed(verify(getOperation())) || failed(forEachStep(getOperation(), applyDefaults))) {
      signalPassFailure();
      return;
    }
    // After offloading, the other functions have been written again, to follow the weights to their places.
    if (isConstrained && (failed(reportRefusal(getContext(), planMicroBatch())) ||
                          (!offloadTo.empty() && failed(forEachStep(getOperation(), applyDefaults)))))
      signalPassFailure();
  }

  llvm::Error planMicroBatch() {
    const PlanScheduleOptions options{memoryBudget,
                                      machine,
                                      microBatches,
                                      busyRanks,
                                      threads,
                                      workspace,
                                      llvm::to_vector(pins),
                                      arenaBytes,
                                      llvm::to_vector(offloadTo),
                                      hostMemory,
                                      reshardAfterForward,
                                      prefetch,
                                      bucketBytes};
    // Only a search needs costs, and only places need sizes. Otherwise no machine is read, and so none can change the
    // program.
    std::optional<Setting> setting;
    if (!memoryBudget.empty() || !offloadTo.empty())
      if (llvm::Error error = Setting::parse(options, targetsCuda(getOperation())).moveInto(setting))
        return error;
    llvm::Expected<Step> step = setting ? Step::read(getOperation(), *setting) : Step::readMicroBatch(getOperation());
    if (!step)
      return step.takeError();

    llvm::Expected<planner::Space> space = findSpace(*step, options, setting);
    if (!space)
      return space.takeError();
    llvm::Expected<planner::Plan> chosen =
        setting && !memoryBudget.empty() ? search(*step, *setting, *space) : space->start;
    if (!chosen)
      return chosen.takeError();
    step->rewrite(*chosen, Streams::Overlapped);
    return llvm::Error::success();
  }

  llvm::Expected<planner::Plan> search(Step &step, const Setting &setting, const planner::Space &space) {
    llvm::Expected<int64_t> budget = planner::parseBytes(memoryBudget, "the memory budget");
    if (!budget)
      return budget.takeError();
    planner::Search search(step.graph, setting.machine, space);
    const planner::Found &smallest = search.smallest();
    const int64_t unmovable = step.graph.footprint.besideArena() - search.movableBytes();
    int64_t allowed = *budget - unmovable;
    if (allowed < smallest.bytes)
      return refuse(*budget, unmovable + smallest.bytes, step.graph, space, smallest.plan);
    const auto footprintOf = [&](const planner::Plan &plan) {
      return planner::Offloaded(step.graph, planner::Scheduler(step.graph).run(plan)).footprint;
    };
    if (arenaBytes > 0)
      allowed = std::clamp<int64_t>(arenaBytes + footprintOf(smallest.plan).besideArena() - unmovable, smallest.bytes,
                                    allowed);
    const planner::Plan plan = search.fastestWithin(allowed).plan;

    if (auto earlier = fsdp::findDeclaration<fsdp::BudgetOp>(getOperation()))
      earlier.erase();
    OpBuilder builder(fsdp::findDeclaration<fsdp::MeshOp>(getOperation()));
    const planner::Footprint footprint = footprintOf(plan);
    fsdp::BudgetOp::create(builder, getOperation().getLoc(), *budget, footprint.fixed(), footprint.workspace,
                           unmovable + smallest.bytes, !step.graph.updatesEarly);
    return plan;
  }
};

} // namespace
} // namespace fsdpc
