#include "passes/Passes.h"
#include "passes/schedule/planning/Step.h"
#include "planner/Defaults.h"

using namespace mlir;

namespace fsdpc {

#define GEN_PASS_DEF_SCHEDULESTREAMS
#include "passes/Passes.h.inc"

namespace {

struct ScheduleStreamsPass : impl::ScheduleStreamsBase<ScheduleStreamsPass> {
  using Base::Base;

  void runOnOperation() override {
    const auto choose = [&](const planner::Graph &graph, planner::Plan &plan) {
      planner::chooseOverlap(graph, prefetch, plan);
    };
    if (failed(replanSerialSteps(getOperation(), Streams::Overlapped, choose)))
      signalPassFailure();
  }
};

} // namespace
} // namespace fsdpc
