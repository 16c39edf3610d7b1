#include "compiler/Pipeline.h"

using namespace mlir;

namespace fsdpc {

void buildPipeline(OpPassManager &passes, const PipelineOptions &options) {
  // First, so that a parameter that only dead code reads is never gathered.
  passes.addPass(createPruneGradients());
  passes.addPass(createLayoutSegments());
  passes.addPass(createPadSegments({.worldSize = options.worldSize}));
  passes.addPass(createInsertAllGather());
  passes.addPass(createInsertReduceScatter());
  // Before bucketing, which then sees the gathers of backward too.
  passes.addPass(createPlaceReshards());
  passes.addPass(createBucketCollectives({.bucketBytes = options.bucketBytes}));
  // The schedule has been serial so far. This is the only pass that makes anything concurrent.
  passes.addPass(createScheduleStreams({.prefetch = options.prefetch}));
  // Lifetimes are final only once nothing moves any more.
  passes.addPass(createPlanMemory());
  passes.addPass(createVerifySchedule());
}

void registerPassesAndPipeline() {
  registerFsdpPasses();
  PassPipelineRegistration<PipelineOptions>("fsdp-pipeline", "Shards, schedules, plans and verifies an exported model",
                                            buildPipeline);
}

} // namespace fsdpc
