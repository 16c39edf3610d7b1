#pragma once

#include "passes/Passes.h"

#include "mlir/Pass/PassManager.h"
#include "mlir/Pass/PassOptions.h"

namespace fsdpc {

struct PipelineOptions : mlir::PassPipelineOptions<PipelineOptions> {
  Option<int64_t> worldSize{*this, "world-size", llvm::cl::desc("The number of ranks"), llvm::cl::init(1)};
  Option<int64_t> bucketBytes{*this, "bucket-bytes", llvm::cl::desc("The most bytes in a bucket of several segments"),
                              llvm::cl::init(kDefaultBucketBytes)};
  Option<unsigned> prefetch{*this, "prefetch", llvm::cl::desc("How many buckets to gather ahead"), llvm::cl::init(1)};
};

/// From an exported model to a scheduled, planned and verified program. Lowering is not included.
void buildPipeline(mlir::OpPassManager &passes, const PipelineOptions &options);

/// Registers every pass, and the pipeline as `fsdp-pipeline`.
void registerPassesAndPipeline();

} // namespace fsdpc
