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
  const int64_t minimum = graph.footprint.besideArena() + smallest.arenaBytes;
  std::string text = "a memory budget of " + planner::formatBytes(budget) +
                     " cannot be met; the smallest that can is " + planner::formatBytes(minimum) + " (" +
                     std::to_string(minimum) + " bytes), which holds on each rank:";
  for (const auto &[name, bytes] : planner::describePeak(graph, planner::Scheduler(graph).run(smallest.plan)))
    if (bytes > 0)
      text += "\n  " + name + ": " + planner::formatBytes(bytes);
  return llvm::createStringError(text + "\nMore ranks shrink the state, and smaller batches the activations");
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
    if (failed(forEachStep(getOperation(), applyDefaults))) {
      signalPassFailure();
    } else if (llvm::Error error = isConstrained ? planMicroBatch() : llvm::Error::success()) {
      emitError(refusalLocation(&getContext()), llvm::toString(std::move(error)));
      signalPassFailure();
    }
  }

  llvm::Error planMicroBatch() {
    // Only a search needs costs. Without one no machine is read, and so none can change the program.
    std::optional<Setting> setting;
    if (!memoryBudget.empty())
      if (llvm::Error error =
              Setting::parse(machine, targetsCuda(getOperation()), microBatches, threads, workspace).moveInto(setting))
        return error;
    llvm::Expected<Step> step = setting ? Step::read(getOperation(), *setting) : Step::readMicroBatch(getOperation());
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
    llvm::Expected<planner::Plan> chosen = setting ? search(*step, *setting, space) : space.start;
    if (!chosen)
      return chosen.takeError();
    step->rewrite(*chosen, Streams::Overlapped);
    return llvm::Error::success();
  }

  llvm::Expected<planner::Plan> search(Step &step, const Setting &setting, const planner::Space &space) {
    llvm::Expected<int64_t> budget = planner::parseBytes(memoryBudget, "the memory budget");
    if (!budget)
      return budget.takeError();
    const planner::Footprint &footprint = step.graph.footprint;
    planner::Search search(step.graph, setting.machine, space);
    const int64_t minArena = search.smallest().arenaBytes;
    int64_t allowedArena = *budget - footprint.besideArena();
    if (allowedArena < minArena)
      return refuse(*budget, step.graph, search.smallest());
    if (arenaBytes > 0)
      allowedArena = std::clamp<int64_t>(arenaBytes, minArena, allowedArena);

    if (auto earlier = fsdp::findDeclaration<fsdp::BudgetOp>(getOperation()))
      earlier.erase();
    OpBuilder builder(fsdp::findDeclaration<fsdp::MeshOp>(getOperation()));
    fsdp::BudgetOp::create(builder, getOperation().getLoc(), *budget, footprint.fixed(), footprint.workspace,
                           footprint.besideArena() + minArena, !step.graph.updatesEarly);
    return search.fastestWithin(allowedArena).plan;
  }
};

} // namespace
} // namespace fsdpc
