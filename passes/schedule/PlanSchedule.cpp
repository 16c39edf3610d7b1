#include "passes/Passes.h"
#include "passes/schedule/planning/Step.h"
#include "planner/Pins.h"
#include "planner/Search.h"
#include "planner/Sizes.h"

using namespace mlir;

namespace fsdpc {

#define GEN_PASS_DEF_PLANSCHEDULE
#include "passes/Passes.h.inc"

namespace {

llvm::Error refuse(int64_t budget, const planner::Graph &graph, const planner::Found &smallest) {
  const int64_t least = graph.footprint.besideArena() + smallest.arenaBytes;
  std::string text = "a memory budget of " + planner::formatBytes(budget) +
                     " cannot be met; the smallest that can is " + planner::formatBytes(least) + " (" +
                     std::to_string(least) + " bytes), which holds on each rank:";
  for (const auto &[name, bytes] : planner::describePeak(graph, planner::Scheduler(graph).run(smallest.plan)))
    if (bytes > 0)
      text += "\n  " + name + ": " + planner::formatBytes(bytes);
  return llvm::createStringError(text + "\nMore ranks shrink the state, and smaller batches the activations");
}

struct PlanSchedulePass : impl::PlanScheduleBase<PlanSchedulePass> {
  using Base::Base;

  void runOnOperation() override {
    if (llvm::Error error = plan()) {
      emitError(refusalLocation(&getContext()), llvm::toString(std::move(error)));
      signalPassFailure();
    }
  }

  llvm::Error plan() {
    llvm::Expected<Setting> setting =
        Setting::parse(machine, targetsCuda(getOperation()), microBatches, threads, workspace);
    if (!setting)
      return setting.takeError();
    llvm::Expected<Step> step = Step::read(getOperation(), *setting);
    if (!step)
      return step.takeError();
    planner::Space space(step->graph, {reshardAfterForward, prefetch, bucketBytes});
    for (const std::string &text : pins) {
      llvm::Expected<planner::Pin> pin = planner::Pin::parse(text);
      if (!pin)
        return pin.takeError();
      // Evaluation may well leave out a module that training calls.
      if (!pin->apply(step->graph, space) && !step->function.getEvaluation())
        return llvm::createStringError("the pattern of the pin '" + text + "' matches no module");
    }
    llvm::Expected<planner::Plan> chosen = memoryBudget.empty() ? space.start : search(*step, *setting, space);
    if (!chosen)
      return chosen.takeError();
    step->rewrite(planner::Scheduler(step->graph).run(*chosen));
    return llvm::Error::success();
  }

  llvm::Expected<planner::Plan> search(Step &step, const Setting &setting, const planner::Space &space) {
    llvm::Expected<int64_t> budget = planner::parseBytes(memoryBudget, "the memory budget");
    if (!budget)
      return budget.takeError();
    const planner::Footprint &footprint = step.graph.footprint;
    planner::Search search(step.graph, setting.machine, space);
    const int64_t leastArena = search.smallest().arenaBytes;
    int64_t room = *budget - footprint.besideArena();
    if (room < leastArena)
      return refuse(*budget, step.graph, search.smallest());
    if (arenaBytes > 0)
      room = std::clamp<int64_t>(arenaBytes, leastArena, room);

    if (auto earlier = fsdp::findDeclaration<fsdp::BudgetOp>(getOperation()))
      earlier.erase();
    OpBuilder builder(fsdp::findDeclaration<fsdp::MeshOp>(getOperation()));
    fsdp::BudgetOp::create(builder, getOperation().getLoc(), *budget, footprint.fixed(), footprint.workspace,
                           footprint.besideArena() + leastArena, !step.graph.updatesEarly);
    return search.fastestWithin(room).plan;
  }
};

} // namespace
} // namespace fsdpc
