#include "passes/Passes.h"
#include "passes/schedule/planning/Step.h"
#include "planner/Defaults.h"

using namespace mlir;

namespace fsdpc {

#define GEN_PASS_DEF_PLACERESHARDS
#include "passes/Passes.h.inc"

namespace {

struct PlaceReshardsPass : impl::PlaceReshardsBase<PlaceReshardsPass> {
  using Base::Base;

  void runOnOperation() override {
    const auto choose = [&](const planner::Graph &graph, planner::Plan &plan) {
      planner::chooseReshards(graph, reshardAfterForward, plan);
    };
    if (failed(replanSerialSteps(getOperation(), Streams::Serial, choose)))
      signalPassFailure();
  }
};

} // namespace
} // namespace fsdpc
