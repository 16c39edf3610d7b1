#ifndef FSDPC_PIPELINE_TD
#define FSDPC_PIPELINE_TD

include "passes/Options.td"

def StrategyOption : Option<"strategy", "strategy", "Strategy", "Strategy::FullShard", "What is sharded", [{
  ::llvm::cl::values(
    clEnumValN(Strategy::FullShard, "full_shard", "Weights, gradients and optimizer state (ZeRO-3; the default)"),
    clEnumValN(Strategy::ShardGradOp, "shard_grad_op", "The same, but weights stay gathered from forward to backward"),
    clEnumValN(Strategy::ShardOptimizer, "shard_optimizer", "Every rank keeps the weights whole (ZeRO-1)"),
    clEnumValN(Strategy::HybridShard, "hybrid_shard",
               "full_shard within groups of shard-size ranks, replicated across them"),
    clEnumValN(Strategy::NoShard, "no_shard", "Nothing, as in DDP"))
}]>;

def LayoutOption : Option<"layout", "layout", "ParameterLayout", "ParameterLayout::Flat", "How parameters are stored", [{
  ::llvm::cl::values(
    clEnumValN(ParameterLayout::Flat, "flat", "A block's parameters packed together (the default)"),
    clEnumValN(ParameterLayout::PerParam, "per_param", "Each parameter by itself, split along dimension 0"))
}]>;

def FuseStateGathersOption : NumberOption<"fuseStateGathers", "fuse-state-gathers", "bool", "true",
    "Gather optimizer state in buckets">;
def SplitBackwardOption : Option<"splitBackward", "split-backward", "bool", "false",
    "Make a separate forward and backward, which a caller's own loop drives">;
def DisableOption : ListOption<"disabled", "disable", "std::string", "The optimisations to leave out",
    ValueName<"NAME,...">.flags>;

// TableGen makes the struct `PipelineOptions` of this list. `PipelinePass::read` fills it from a command line.
def Pipeline : Pass<"fsdp-pipeline", "::mlir::ModuleOp"> {
  let summary = "Shards, schedules, plans and verifies an exported model";
  let options = [
    WorldSizeOption, StrategyOption, ShardSizeOption, LayoutOption, PrecisionOption, TargetOption, CudaArchOption,
    EvaluationOption, SplitBackwardOption, BucketBytesOption, PrefetchOption, FuseStateGathersOption, DisableOption,
    MemoryBudgetOption, MachineOption, MicroBatchesOption, ThreadsOption, WorkspaceOption, PinsOption, ArenaBytesOption,
    OffloadToOption, HostMemoryOption, QuantizeFrozenOption, MeshOption, SplitAttentionOption, ChunkBytesOption,
    BusyRanksOption
  ];
}

#endif
