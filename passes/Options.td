#ifndef FSDPC_OPTIONS_TD
#define FSDPC_OPTIONS_TD

// The options that several passes take, or a pass and the pipeline. Each has its name, type, default and help here and
// nowhere else: compiler/Pipeline.td lists those of the pipeline, which are also the flags of fsdp-compile.

include "mlir/Pass/PassBase.td"

// How `--help` shows an option's value.
class ValueName<string name> {
  string flags = "::llvm::cl::value_desc(\"" # name # "\")";
}

class TextOption<string member, string flag, string valueName, string help, string default = "">
    : Option<member, flag, "std::string", !if(!empty(default), "", "\"" # default # "\""), help,
             ValueName<valueName>.flags>;

// An option whose help ends with its default.
class NumberOption<string member, string flag, string type, string default, string help>
    : Option<member, flag, type, default, help # " (default: " # default # ")">;

def PrecisionOption : TextOption<"precision", "precision", "fp32|bf16|bf16-params",
    "The precision of gathers and compute (default: the first of fp32, bf16 and bf16-params that the export has)">;
def EvaluationOption : Option<"evaluation", "evaluation", "bool", "false", "Make the program that evaluates">;
def TargetOption : TextOption<"target", "target", "cpu|cuda",
    "Where the program trains (default: cpu, or in fsdp-compile the machine's)", "cpu">;
def CudaArchOption : TextOption<"cudaArch", "cuda-arch", "sm_NN", "The oldest GPU to run on (default: sm_80)">;

def WorldSizeOption : NumberOption<"worldSize", "world-size", "int64_t", "1", "The number of ranks">;
def ShardSizeOption : Option<"shardSize", "shard-size", "int64_t", "0",
    "The ranks that share one replica, as in hybrid_shard (default: all)">;

def MeshOption : TextOption<"mesh", "mesh", "AXIS=N,...|auto",
    "The ranks along the axes tensor, context and expert; the remaining ones are data-parallel">;
def SplitAttentionOption : TextOption<"splitAttention", "split-attention", "auto|heads|keys",
    "Whether attention on a split sequence exchanges heads or passes keys round (default: the faster)", "auto">;
def ChunkBytesOption : Option<"chunkBytes", "overlap-bytes", "int64_t", "0",
    "The minimum size of a collective's chunk that overlaps a matmul (default: 16 MiB on CUDA, and no chunks on the CPU)">;
def AxisOption : TextOption<"axis", "axis", "context|tensor", "The axis of the mesh">;
def ReshardAfterForwardOption : NumberOption<"reshardAfterForward", "reshard-after-forward", "bool", "true",
    "Allow a reshard between forward and backward">;
def BucketBytesOption : Option<"bucketBytes", "bucket-bytes", "int64_t", "kDefaultBucketBytes",
    "The maximum size of a bucket of several segments or states (default: 16 MiB)">;
def PrefetchOption : NumberOption<"prefetch", "prefetch", "unsigned", "1",
    "How many buckets the default schedule gathers ahead">;

def MemoryBudgetOption : TextOption<"memoryBudget", "memory-budget", "SIZE",
    "Plan the fastest step within this much memory on each rank, such as 6GiB">;
def MachineOption : TextOption<"machine", "machine", "NAME|FILE",
    "Plan for cpu, a100, h100, rtx4090, a file, or local, which `fsdpc calibrate` measures">;
def MicroBatchesOption : NumberOption<"microBatches", "micro-batches", "int64_t", "1",
    "How many micro-batches a step has on each rank">;
def BusyRanksOption : Option<"busyRanks", "busy-ranks", "int64_t", "0",
    "How many ranks have micro-batches, if there are more ranks than those (default: all)">;
def ThreadsOption : Option<"threads", "threads", "int64_t", "0", "The threads of a CPU rank (default: the machine's)">;
def WorkspaceOption : TextOption<"workspace", "workspace", "SIZE",
    "The size of operators' temporaries, in place of the estimate">;
def PinsOption : ListOption<"pins", "pins", "std::string",
    "For the modules that a glob matches: recompute=all|none, gathered=pass|backward|step, reduce=each|last, "
    "bucket=new|joined, prefetch=N, lag=N, update=device|host, or weights, gradients, optimizer or activations "
    "=device|host|disk", ValueName<"PATTERN:CHOICE=VALUE">.flags>;
def OffloadToOption : ListOption<"offloadTo", "offload-to", "std::string",
    "Where the plan may put what does not fit the budget; may be repeated", ValueName<"host|FOLDER">.flags>;
def HostMemoryOption : TextOption<"hostMemory", "host-memory", "SIZE",
    "What a rank may offload to the host (default: its share of four fifths of the machine's)">;
def QuantizeFrozenOption : ListOption<"quantizeFrozen", "quantize-frozen", "std::string",
    "Store the frozen linear layers, or the frozen matrices that a glob matches, as nf4, nf4-single or int8; may be "
    "repeated", ValueName<"[PATTERN=]FORMAT">.flags>;
def ArenaBytesOption : Option<"arenaBytes", "arena-bytes", "int64_t", "0",
    "For a program that only evaluates: the arena of the program that trains">;

#endif
