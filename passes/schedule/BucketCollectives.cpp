#include "passes/Passes.h"
#include "passes/schedule/planning/Step.h"
#include "planner/Defaults.h"

using namespace mlir;

namespace fsdpc {

#define GEN_PASS_DEF_BUCKETCOLLECTIVES
#include "passes/Passes.h.inc"

namespace {

struct BucketCollectivesPass : impl::BucketCollectivesBase<BucketCollectivesPass> {
  using Base::Base;

  void runOnOperation() override {
    const auto choose = [&](const planner::Graph &graph, planner::Plan &plan) {
      planner::chooseBuckets(graph, bucketBytes, plan);
    };
    if (failed(replanSerialSteps(getOperation(), Streams::Serial, choose)))
      signalPassFailure();
  }
};

} // namespace
} // namespace fsdpc
