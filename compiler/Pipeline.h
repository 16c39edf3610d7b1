#pragma once

#include "passes/Passes.h"

#include "mlir/Pass/PassManager.h"
#include "mlir/Pass/PassOptions.h"

namespace fsdpc {

enum class Strategy : uint8_t { FullShard, ShardGradOp, ShardOptimizer, HybridShard, NoShard };
enum class ParameterLayout : uint8_t { Flat, PerParam };

/// The choices' names, for command lines.
llvm::cl::ValuesClass strategyNames();
llvm::cl::ValuesClass layoutNames();

struct PipelineOptions : mlir::PassPipelineOptions<PipelineOptions> {
  Option<int64_t> worldSize{*this, "world-size", llvm::cl::desc("The number of ranks"), llvm::cl::init(1)};
  Option<Strategy> strategy{*this, "strategy", llvm::cl::desc("What is sharded"), llvm::cl::init(Strategy::FullShard),
                            strategyNames()};
  Option<int64_t> shardSize{*this, "shard-size", llvm::cl::desc("For hybrid_shard: the ranks that share one replica"),
                            llvm::cl::init(0)};
  Option<ParameterLayout> layout{*this, "layout", llvm::cl::desc("How parameters are stored"),
                                 llvm::cl::init(ParameterLayout::Flat), layoutNames()};
  Option<std::string> precision{*this, "precision",
                                llvm::cl::desc("fp32, bf16 or bf16-params; by default the first that the export has")};
  Option<std::string> target{*this, "target", llvm::cl::desc("cpu or cuda"), llvm::cl::init("cpu")};
  Option<std::string> cudaArch{*this, "cuda-arch", llvm::cl::desc("The oldest GPU to run on (default: sm_80)")};
  Option<bool> evaluation{*this, "evaluation", llvm::cl::desc("Make the program that evaluates"),
                          llvm::cl::init(false)};
  Option<int64_t> bucketBytes{*this, "bucket-bytes", llvm::cl::desc("The most bytes in a bucket of several segments"),
                              llvm::cl::init(kDefaultBucketBytes)};
  Option<unsigned> prefetch{*this, "prefetch", llvm::cl::desc("How many buckets to gather ahead"), llvm::cl::init(1)};
  Option<bool> fuseStateGathers{*this, "fuse-state-gathers", llvm::cl::desc("Gather optimizer state in buckets"),
                                llvm::cl::init(true)};
  ListOption<std::string> disabled{*this, "disable",
                                   llvm::cl::desc("Optimisations to leave out, by their passes' names")};

  // As `--fsdp-plan-schedule` takes them.
  Option<std::string> memoryBudget{*this, "memory-budget", llvm::cl::desc("For each rank, such as 6GiB")};
  Option<std::string> machine{*this, "machine", llvm::cl::desc("The name or the file of a machine description")};
  Option<int64_t> microBatches{*this, "micro-batches", llvm::cl::desc("In a step"), llvm::cl::init(1)};
  Option<int64_t> threads{*this, "threads", llvm::cl::desc("Of a CPU rank"), llvm::cl::init(0)};
  Option<std::string> workspace{*this, "workspace", llvm::cl::desc("Room for operators' temporaries")};
  ListOption<std::string> pins{*this, "pins", llvm::cl::desc("Each PATTERN:CHOICE=VALUE")};
  Option<int64_t> arenaBytes{*this, "arena-bytes",
                             llvm::cl::desc("For evaluation: the arena of the program that trains"), llvm::cl::init(0)};
};

/// From an exported model to a scheduled, planned and verified program. Lowering is not included.
llvm::Error buildPipeline(mlir::OpPassManager &passes, const PipelineOptions &options);

/// Registers every pass, and the pipeline as `fsdp-pipeline`.
void registerPassesAndPipeline();

} // namespace fsdpc
