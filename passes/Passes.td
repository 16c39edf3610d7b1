#ifndef FSDPC_PASSES_TD
#define FSDPC_PASSES_TD

include "passes/Options.td"

class Fsdp_Pass<string name> : Pass<"fsdp-" # name, "::mlir::ModuleOp"> {
  let dependentDialects = ["::fsdpc::fsdp::FsdpDialect"];
}

def UpgradeFormat : Fsdp_Pass<"upgrade-format"> {
  let summary = "Brings a model that an earlier release exported to the present format";
  let description = [{
    Before version 4, an export only named its optimizers. This pass writes their
    state and their rules.
  }];
}

def SelectVariant : Fsdp_Pass<"select-variant"> {
  let summary = "Keeps one of the variants of the step that an export holds";
  let description = [{
    Without a precision, it is the first that the export has. A program for
    evaluation hands out no state, so it loses those functions too.
  }];
  let options = [PrecisionOption, EvaluationOption];
}

def Freeze : Fsdp_Pass<"freeze"> {
  let summary = "Marks parameters as frozen or not, as a schedule has them at one step";
  let description = [{
    A rule is `freeze:PATTERN@STEP` or `unfreeze:PATTERN@STEP`, and holds from
    that step on; without `@STEP`, from step 1. Rules apply by step, and within a
    step in the order given. A pattern is a glob, and must match some name.

    What is frozen at step 1 also `starts_frozen`, so every step's program has
    the same layout.
  }];
  let options = [
    ListOption<"rules", "rules", "std::string", "The schedule">,
    Option<"step", "step", "int64_t", "1", "The step whose program this is">
  ];
}

def PruneGradients : Fsdp_Pass<"prune-gradients"> {
  let summary = "Drops the gradients of frozen parameters, and the compute that only they need";
  let description = [{
    An export has a gradient for every parameter that could be unfrozen. Afterwards
    only parameters that are not `frozen` have one, and no dead call remains.
    A backward operator with an `output_mask` is asked only for what is used.
  }];
}

def PrepareSplit : Fsdp_Pass<"prepare-split"> {
  let summary = "Has backward start from its caller's gradient, and leave the buffers to forward";
  let description = [{
    It runs before the optimisations, so that what they make can still be split by
    `--fsdp-split-backward`. `fsdp.backward` then yields the gradient of the loss's sum,
    which multiplies the call that capture has marked as the seed.

    ```mlir
    fsdp.backward
    %seed = compute.call "aten.ones_like"(%sum) {fsdp.seed} : (f32[]) -> f32[]
    // becomes, with a cast of %gradient to f32
    %gradient = fsdp.backward : f64[]
    %one = compute.call "aten.ones_like"(%sum) : (f32[]) -> f32[]
    %seed = compute.call "aten.mul.Tensor"(%one, %narrow) : (f32[], f32[]) -> f32[]
    ```

    The copies that become the buffers' new values move into forward. The pass refuses
    a step whose backward computes such a value, and an export without a seed.
  }];
}

def RoundWeights : Fsdp_Pass<"round-weights"> {
  let summary = "Has bf16 functions read their f32 matrices as bf16";
  let description = [{
    Such a function was traced under autocast, which casts a weight before each
    use. Those casts go, and the gather rounds instead, on half the bytes. Any
    other use gets the rounded values back in f32, just before it. Vectors,
    scalars and `exact` matrices are left as they are.

    ```mlir
    %w = fsdp.read_parameter @w : f32[4, 4]
    %r = compute.call "aten._to_copy"(%w, bf16) : (f32[4, 4]) -> bf16[4, 4]
    // becomes
    %r = fsdp.read_parameter @w : bf16[4, 4]
    ```
  }];
}

def WidenGradients : Fsdp_Pass<"widen-gradients"> {
  let summary = "Sums the terms of a parameter's gradient in f32";
  let description = [{
    With `bf16_params`, autograd adds the gradients of a weight's uses in bf16,
    and the sum is cast to f32. This pass casts each term instead, and has an
    embedding add its rows in f32. Later passes can then have each term add itself to
    the gradient buffer, as they do under autocast.

    ```mlir
    %sum = compute.call "aten.add.Tensor"(%a, %b) : (bf16[4], bf16[4]) -> bf16[4]
    %wide = compute.call "aten._to_copy"(%sum, f32) : (bf16[4]) -> f32[4]
    // becomes, with a cast after each term
    %wide = compute.call "aten.add.Tensor"(%a32, %b32) : (f32[4], f32[4]) -> f32[4]
    ```
  }];
}

def SelectTarget : Fsdp_Pass<"select-target"> {
  let summary = "Makes a device-neutral program one for the CPU or for CUDA";
  let description = [{
    The module gets the attribute `fsdp.target` and, for CUDA, `fsdp.cuda_arch`.
    Capture records what ATen does on the CPU, so only CUDA needs changes:

    - Attention becomes `fsdpc.cuda_attention`, whose kernel the runtime chooses. It
      keeps two words of random state, and backward gets its forward's key. Queries,
      keys and values become token-major, so that the kernel's results are too.
    - Layer and group norms over mixed dtypes compute in f32. Layer and batch
      norms keep their statistics in f32, and group norms get row-major operands.
  }];
  let options = [TargetOption, CudaArchOption];
}

def SimplifyAttention : Fsdp_Pass<"simplify-attention"> {
  let summary = "Recovers the structure of masks, and grouped heads, from the trace";
  let description = [{
    A mask that is Boolean, or holds only 0 and minus infinity, is split into the
    conditions that it is the conjunction of. Each must be one of these at every size,
    or else the whole mask stays:

    - A comparison of the query's index with the key's, which becomes `causal` or a
      side of the window. Positions serve as indices if the mask also has groups
      within which they provably count up by one.
    - An equality of a query's integer and a key's, which becomes groups.
    - A flag of the key alone, which becomes a mask that is broadcast along the queries.
    - A flag of the query alone, which becomes a group that has no key.

    Forward and backward get the same arguments, and hide the same scores as before.
    Keys and values that were repeated for each head of a group are passed once.

    ```mlir
    %same = compute.call "aten.eq.Tensor"(%of_query, %of_key)
    %mask = compute.call "aten.tril"(%same)
    compute.call "fsdpc.attention"(%q, %k, %v, %mask, 0.0, false, 0.5)
    // becomes
    compute.call "fsdpc.attention"(%q, %k, %v, none, 0.0, true, 0.5, %documents, %documents)
    ```
  }];
}

def FuseLoss : Fsdp_Pass<"fuse-loss"> {
  let summary = "Fuses an output projection with its cross-entropy";
  let description = [{
    Where nothing else reads the logits, one call computes the loss and the
    projection's gradients, for a chunk of rows at a time. It takes the fewest chunks
    that keep to `chunk-bytes`. Since each one passes over the weights and their
    gradient, 256 rows are always allowed, or 2,048 on CUDA, where the rows are also
    padded to a multiple of 64 logits.
  }];
  let options = [
    Option<"chunkBytes", "chunk-bytes", "int64_t", "0", "The limit for a chunk's logits (default: 8 MiB, and 512 MiB on CUDA)">
  ];
}

def DeclareMesh : Fsdp_Pass<"declare-mesh"> {
  let summary = "Declares a mesh with the axes tensor, context or expert, and cuts parameters into slabs for it";
  let description = [{
    Matrices go into slabs over `tensor`, and stacks of matrices over `expert`. That follows from the
    declarations alone, so all programs of a model store it alike. Resident weights have no slabs.

    ```mlir
    fsdp.parameter @w : f32[101, 48] in_slabs 2 over "tensor" group 0
    fsdp.mesh [replica = 1, shard = 3, tensor = 2]
    ```

    It refuses a model with collectives of its own, and a step with a separate backward.
  }];
  let options = [
    WorldSizeOption, ShardSizeOption, MeshOption,
    Option<"resident", "resident", "bool", "false", "Keep the weights whole on every rank">,
    Option<"perParam", "per-param", "bool", "false",
           "Keep each parameter split by rows, and so cut slabs only along an axis that has all the shards">,
    Option<"frozenSlabs", "frozen-slabs", "bool", "true", "Cut frozen parameters into slabs too">
  ];
}

def RepeatKeys : Fsdp_Pass<"repeat-keys"> {
  let summary = "Repeats grouped heads of keys and values, until each rank along `tensor` can have equally many";
  let description = [{
    It does so only where the heads of the queries divide by the ranks. Backward sums the gradients of the repeats.
  }];
}

def PropagateShardings : Fsdp_Pass<"propagate-shardings"> {
  let summary = "Chooses for each call which of its loops the ranks along one axis split";
  let description = [{
    Needs a mesh. A loop is cut as [outer, extent, inner], and the ranks split the middle.

    ```mlir
    %h = compute.call "aten.mm"(%x, %w) {fsdp.split = {over = "tensor", loop = "columns", extent = 2, inner = 36}}
    ```

    In this order, a call gets
    1. over `tensor`, the loop of a region that starts at a matmul's columns and ends at the matmuls that
       sum over them;
    2. the vocabulary, if it is an embedding or a fused loss whose table is in slabs;
    3. `terms`, if it is linear and its inputs are sums that are not taken yet;
    4. the loop over the tokens, which are `folded` over `context`. Attention gets its heads instead where
       the machine exchanges those faster than it passes keys round;
    5. a loop along which an input is split.

    Any other call gets none, and so runs on whole operands. No module's name is read.
  }];
  let options = [AxisOption, SplitAttentionOption, MachineOption];
}

def Partition : Fsdp_Pass<"partition"> {
  let summary = "Rewrites each function for one rank along an axis, with collectives where shardings meet";
  let description = [{
    Follows each call's `fsdp.split`. Any choices give the same result, and so do none. Sizes that do not divide become
    derived dimensions, so no call sees padding. A collective is a call of `fsdpc.shuffle`, which later passes can treat as any other.

    ```mlir
    %x = compute.call "fsdpc.shuffle"(%own, "tensor", 1, false, none, false, false) : (f32[s0, 1, 384]) -> f32[s0, 2, 384]
    ```

    Backward gathers again what forward has gathered. A gradient becomes the rank's slab, or else a term that
    the reduce-scatter will sum. So do the tallies. Random calls that are split draw other numbers on each rank.
  }];
  let options = [AxisOption];
}

def ChunkMatmuls : Fsdp_Pass<"chunk-matmuls"> {
  let summary = "Cuts the collectives around a matmul into chunks, so that each can overlap the matmul on another";
  let description = [{
    An all-gather that only matmuls read is cut along its columns, and they add up the chunks' products. A matmul whose result
    is reduce-scattered computes a chunk of columns at a time. There are at most four chunks.
  }];
  let options = [ChunkBytesOption];
}

def SpreadExperts : Fsdp_Pass<"spread-experts"> {
  let summary = "Sends the rows of grouped matmuls to the ranks of their experts";
  let description = [{
    The ranks along `expert` gather each other's counts, and a call binds the number of rows that this rank receives. Its upper bound
    is all rows of all those ranks. The rows stay away for as long as calls treat them one by one, and a weight's
    gradient is computed where the weight is. Any other use of a parameter in slabs gathers it.

    It refuses a program that changes such a gradient by more than casts and sums.
  }];
}

def StartShuffles : Fsdp_Pass<"start-shuffles"> {
  let summary = "Turns the collectives on activations into `fsdp.shuffle` and `fsdp.dispatch`, and lets them overlap compute";
  let description = [{
    Each starts as soon as its operand is ready, but at most two matmuls early, and is waited for where its result is
    first needed. They keep their order, and none is in flight where backward begins.
  }];
}

def FoldProducts : Fsdp_Pass<"fold-products"> {
  let summary = "Lets matmuls and embedding gradients add to what is there";
  let description = [{
    The sum of a matmul, or of an embedding's gradient, and a tensor that serves
    nothing else becomes `fsdpc.add_product` or `fsdpc.add_rows`. A matmul of 16
    bits that is widened to be a gradient becomes `fsdpc.product`. Neighbouring
    casts of one tensor are made once.
  }];
}

def HoistTables : Fsdp_Pass<"hoist-tables"> {
  let summary = "Moves what does not depend on data or weights into the function `tables`";
  let description = [{
    On the CPU that includes what depends on small buffers, which the runtime
    watches for changes. On a GPU, watching them would make the host wait.
  }];
}

def DecomposeRows : Fsdp_Pass<"decompose-rows"> {
  let summary = "Spells out softmax and layer norm along rows, and their gradients";
  let description = [{ They become elementwise calls and reductions in f32, which can be fused. }];
}

def FuseKernels : Fsdp_Pass<"fuse-kernels"> {
  let summary = "Turns chains of elementwise calls and row reductions into kernels";
  let description = [{
    A kernel is a function of `linalg` ops in a nested module, named after its
    contents, so equal ones exist once. It reaches through views and concatenations,
    and rounds wherever the calls did.

    A value with several users is computed again by each, unless that would read
    more bytes than it has. Likewise backward computes again what it can get from
    tensors that it keeps anyway. A call that joins no other stays as it is.

    With `split-at-saved`, forward starts a new kernel after a tensor that backward
    keeps. What follows that tensor can then be recomputed from it.

    For CUDA, a kernel may also sum columns. It then yields a few rows of partial
    sums, which a call after it adds. Each kernel's `fsdp.tiling` says how threads
    share its loops, and its calls pass the grid.
  }];
  let options = [Option<"splitAtSaved", "split-at-saved", "bool", "false", "Prepare for recomputation">,
                 Option<"onlyInvoked", "only-invoked", "bool", "false", "Fuse only in functions that have arguments">];
  let dependentDialects = [
    "::mlir::arith::ArithDialect", "::mlir::func::FuncDialect", "::mlir::linalg::LinalgDialect",
    "::mlir::math::MathDialect", "::mlir::memref::MemRefDialect"];
}

def QuantizeFrozen : Fsdp_Pass<"quantize-frozen"> {
  let summary = "Stores frozen matrices in a quantised format, and dequantises them at each use";
  let description = [{
    A format alone takes the parameters that capture has marked `fsdp.linear`. With a pattern
    it takes all matrices in the modules that match, and `none` exempts those again. Only
    what starts frozen is taken, so all programs of a model agree, and one that trains such a
    parameter is refused.

    The parameter becomes a vector of bytes, which later passes shard and gather like any other.

    ```mlir
    %bytes = fsdp.read_parameter @w : ui8[3392]
    %flat = compute.call "fsdpc.kernel"("dequantize_5f0c", 64, 64, %bytes) : (ui8[3392]) -> bf16[4096]
    ```
  }];
  let dependentDialects = ["::fsdpc::fsdp::FsdpDialect", "::mlir::func::FuncDialect", "::mlir::memref::MemRefDialect"];
  let options = [QuantizeFrozenOption];
}

def SplitBackward : Fsdp_Pass<"split-backward"> {
  let summary = "Cuts a micro-batch into the functions `forward` and `backward`";
  let description = [{
    Needs `--fsdp-prepare-split`, and a function that is not sharded yet. `forward` returns
    the sum and the count of each `fsdp.tally`, and then the saved tensors. `backward` takes
    the gradient of the loss's sum, and then all of those.

    ```mlir
    fsdp.func "forward" {
      ...
      fsdp.return %sum, %count, %y named ["loss/sum", "loss/count"] : f64[], f64[], f32[s0, 4]
    }
    fsdp.func "backward" (%gradient: f64[], %sum: f64[], %count: f64[], %y: f32[s0, 4]) {
      fsdp.tally "loss" sum %sum count %count
      ...
    }
    ```

    Each storage is saved once, and backward makes its views again. Backward reads
    parameters and constants again. What it needs of the batch, the buffers, the tables and
    the counts is copied, since another forward may change those. Forward writes the
    buffers and backward adds to the accumulators, so a forward alone does not count in the step.

    A module call becomes `call_forward` and, if it has the marker, `call_backward`. Each
    returns its `fsdp.output`s by name, as row-major tensors with the same elements.
    `call_backward` takes the marker's gradients and then the saved tensors. No output is a
    saved tensor too, since the caller may overwrite it.

    ```mlir
    fsdp.func "call_forward" {
      ...
      fsdp.return %y, %saved named ["y"] : f32[s0, 4], f32[s0, 8]
    }
    fsdp.func "call_backward" (%dy: f32[s0, 4], %saved: f32[s0, 8]) {
      ...
      fsdp.return %dx named ["dx"] : f32[s0, 8]
    }
    ```
  }];
}

def AccumulateInPlace : Fsdp_Pass<"accumulate-in-place"> {
  let summary = "Has `fsdpc.add_product` and `fsdpc.add_rows` overwrite an addend that nothing else reads";
}

def UpdateEarly : Fsdp_Pass<"update-early"> {
  let summary = "Lets reductions apply the update, so that no gradient shard is stored";
  let description = [{
    Needs the serial schedule. It inserts `fsdp.allow_updates`, marks each reduction
    as `updating`, and moves it behind the tallies and the last read of its segments'
    stored weights. It adds `early_update`, which is `update` without the optimizer's step.

    It leaves a program alone that has replicas, resident weights or Muon, or that
    computes the gradients' divisor after the last micro-batch. So it does if backward
    calls an operator that might fail: a failed step must change no weight.
  }];
}

def InsertGuardedUpdate : Fsdp_Pass<"insert-guarded-update"> {
  let summary = "Computes the gradients' scale, and adds the update that can clip or skip a step";
  let description = [{
    In `update`, the scale is the inverse of the count. Clipping and skipping need the
    gradient's norm before any weight changes, which costs one more pass over the
    gradients. So `guarded_update` is a copy of `update` that takes that pass, and the
    runtime calls it only when a step's settings ask for it. Both report "skipped".
  }];
}

def LayoutSegments : Fsdp_Pass<"layout-segments"> {
  let summary = "Packs parameters into segments";
  let description = [{
    Parameters of one block and one dtype share a segment, each at a multiple of
    64 bytes; those that start frozen, and each frozen model's, get segments of
    their own. The layout depends on nothing that changes during training.
    Parameters that a segment already holds stay where they are.

    ```mlir
    fsdp.parameter @w : f32[3, 5] in "h.0" group 0
    fsdp.parameter @b : f32[3] in "h.0" group 0
    // adds
    fsdp.segment @h.0 : f32[19] holds [@w, @b] at [0, 16]
    ```

    Under autocast, what is not rounded lies apart, so that the rest can be gathered
    rounded: all vectors and scalars together, and each block's `exact` matrices.
    With `per-param`, each parameter is a segment, to be split by rows.
  }];
  let options = [Option<"perParam", "per-param", "bool", "false", "Give each parameter its own segment">];
}

def PadSegments : Fsdp_Pass<"pad-segments"> {
  let summary = "Pads segments so that they split evenly over the ranks";
  let description = [{
    Declares the mesh, and makes each shard a multiple of 64 bytes or, for a
    segment `by_rows`, a whole number of rows. Running it again changes nothing;
    another mesh is an error.

    ```mlir
    fsdp.segment @h.0 : f32[19] holds [@w, @b] at [0, 16]
    // becomes, for 3 ranks
    fsdp.segment @h.0 : f32[48] holds [@w, @b] at [0, 16] shards 3
    ```
  }];
  let options = [
    WorldSizeOption,
    ShardSizeOption,
    Option<"resident", "resident", "bool", "false", "Keep the weights whole on every rank">
  ];
}

def OffloadSegments : Fsdp_Pass<"offload-segments"> {
  let summary = "Declares the places that no plan chooses";
  let description = [{
    Needs padded segments, and no gathers yet. A parameter that is marked `fsdp.offloaded`
    puts its segment's weights and gradient into the host's memory.

    With `all-weights`, all weights are declared in the slowest space, unless the mesh is
    resident. A copy finds its source wherever that is, so such a program suits any places
    that the program which trains has chosen. Evaluation and module calls are compiled so.
  }];
  let options = [OffloadToOption, Option<"allWeights", "all-weights", "bool", "false", "Offload all weights">];
}

def KeepRounded : Fsdp_Pass<"keep-rounded"> {
  let summary = "Stores a bf16 copy of each segment that the step reads as bf16";
  let description = [{
    Needs segments, and one precision. The update then writes each weight's rounding
    beside it, so that no gather or call has to round. That costs two bytes for each
    stored weight. The choice follows from the declarations alone, so all programs
    that train or evaluate one model agree on it.

    ```mlir
    fsdp.segment @h.0 : f32[48] holds [@w] at [0] shards 3 rounded
    ```
  }];
}

def InsertAllGather : Fsdp_Pass<"insert-all-gather"> {
  let summary = "Gathers each segment before its first use";
  let description = [{
    Needs padded segments. Every `fsdp.read_parameter` becomes a view of the
    gathered segment, so nothing is copied after the gather. A resident mesh
    gathers nothing: the view is of the stored segment. A segment that is only
    read as bf16 is gathered as bf16: from its stored copy if it is `rounded`, and otherwise
    after a copy that rounds the shard into its own place. If it is `rounded` and the rank stores all of
    it, the view is of the stored copy, and nothing is gathered either.
  }];
}

def InsertReduceScatter : Fsdp_Pass<"insert-reduce-scatter"> {
  let summary = "Reduces each segment's gradients as soon as the last is computed";
  let description = [{
    Needs padded segments. The call that computes a gradient writes it straight
    into the segment's gradient buffer. It is copied there only if its layout is
    not the parameter's, or if something else uses it too. A step's later micro-batches
    add to the gradient shards. Where there are replicas, the last one also sums each
    shard over them, right after its reduction, so that this overlaps backward too.

    The update is sharded as well: the optimizer steps over the reduced shards,
    and the totals and the gradient's norm are summed over the ranks. Resident
    weights take in the other ranks' shards after that step.

    A function `count` is followed by `sum_counts`, which sums its counts over the ranks.
  }];
}

def CompleteRules : Fsdp_Pass<"complete-rules"> {
  let summary = "Fits the optimizer's rules and state to how the parameters are stored";
  let description = [{
    Needs a mesh. It drops the applications whose members get no gradient. A rule for
    weights of 16 bits then works on the state "master", and one for a segment with a
    rounded copy writes that too.

    Each state gets its split, which depends only on its size and on the layout. State
    with an element for each of its parameter's, or for each of its blocks, lies on the
    same ranks as those. Other state is whole on every rank if it is small, and otherwise
    split evenly.
  }];
}

def FuseUpdates : Fsdp_Pass<"fuse-updates"> {
  let summary = "Makes one kernel of each rule that is elementwise";
  let description = [{
    Needs complete rules. The rule's work on tensors becomes an `fsdp.map`, whose
    kernel serves any shape and any part of a parameter.
  }];
  let dependentDialects = ["::fsdpc::fsdp::FsdpDialect", "::mlir::arith::ArithDialect", "::mlir::func::FuncDialect",
                           "::mlir::linalg::LinalgDialect", "::mlir::math::MathDialect",
                           "::mlir::memref::MemRefDialect"];
}

def ShardRules : Fsdp_Pass<"shard-rules"> {
  let summary = "Turns the rules that are no kernel into functions and collectives";
  let description = [{
    Needs complete rules. Each call of a rule runs in one of three places:

    - Elementwise work runs on each rank's part. So do reductions over blocks that no
      shard cuts. Any other sum or extreme gives partial results, and those of all
      parameters share one all-reduce.
    - Work on small tensors, such as those results, runs on every rank.
    - Work that needs a whole tensor runs on one rank, between a gather and a scatter.
      The costliest goes first, to the rank with the least work, and a wave of it ends
      when a rank's scratch buffers are full. Replicas share the work too.

    A rule becomes a function for each place and each phase between two collectives.
    No part outlives its function: a later phase computes it again, and only the last
    writes. The function `apply_rules` invokes them all, after each optimizer step.
  }];
  let options = [
    Option<"scratchBytes", "scratch-bytes", "int64_t", "kDefaultBucketBytes",
           "A rank's scratch buffers in a wave, unless the first application needs more">
  ];
}

def StoreInPlace : Fsdp_Pass<"store-in-place"> {
  let summary = "Has calls write straight into the arguments that their results are stored to";
  let description = [{
    It does so where nothing reads the argument afterwards, and the call either does not
    read it or is a kernel that may overwrite it. Any other `fsdp.store` becomes a copy.
  }];
}

def PlaceReshards : Fsdp_Pass<"place-reshards"> {
  let summary = "Gives up each gathered segment after its last use";
  let description = [{
    A segment that both passes use is also resharded after its last use in
    forward, and gathered again for backward, if another segment is gathered in
    between. Otherwise that would free memory that nothing needs, so the root
    and the last block stay gathered.

    This is the first of the three rules of `--fsdp-plan-schedule`'s default schedule.
    Like the other two, it changes only functions whose collectives are still serial.
  }];
  let options = [ReshardAfterForwardOption];
}

def BucketCollectives : Fsdp_Pass<"bucket-collectives"> {
  let summary = "Merges neighbouring small collectives into grouped ones";
  let description = [{
    The second rule of the default schedule. Gathers join the first of their bucket,
    and reductions the last. No bucket spans the start of backward. Segments stay
    where they are: a bucket packs nothing. A segment that has no reshard yet gets
    one after its last use.
  }];
  let options = [BucketBytesOption];
}

def InsertStateGathers : Fsdp_Pass<"insert-state-gathers"> {
  let summary = "Adds the function that hands out the optimizer's state";
  let description = [{
    Needs padded segments. It gathers each state of each parameter that is in
    the optimizer, frozen or not, since a frozen one keeps what it had. With one
    shard it gathers nothing, and hands out the storage itself. A program for
    evaluation gets no such function.
  }];
}

def FuseStateGathers : Fsdp_Pass<"fuse-state-gathers"> {
  let summary = "Merges the gathers of optimizer state into one for each bucket";
  let description = [{
    Buckets run across states, parameters and blocks, up to a size.

    ```mlir
    %0 = fsdp.state_gather [exp_avg of @w] : <f32[4]>
    %1 = fsdp.wait %0 : <f32[4]>
    %2 = fsdp.state_gather [exp_avg of @b] : <f32[2]>
    %3 = fsdp.wait %2 : <f32[2]>
    // becomes
    %0 = fsdp.state_gather [exp_avg of @w, exp_avg of @b] : <f32[4], f32[2]>
    %1:2 = fsdp.wait %0 : <f32[4], f32[2]>
    ```
  }];
  let options = [BucketBytesOption];
}

def ScheduleStreams : Fsdp_Pass<"schedule-streams"> {
  let summary = "Moves collectives onto their streams, and lets them overlap compute";
  let description = [{
    The third rule of the default schedule. A gather starts `prefetch` buckets before
    it is needed, up to 100. A reduction is waited for only when the next one starts,
    so that two gradient buckets at most are alive. Collectives keep their order, and
    results do not change.
  }];
  let options = [PrefetchOption];
}

def PlanSchedule : Fsdp_Pass<"plan-schedule"> {
  let summary = "Schedules the all-gathers and reduce-scatters, and under a budget searches for the shortest step";
  let description = [{
    Needs a sharded program, and replaces whatever schedule it has. The calls keep their
    order. A function without all-gathers or reduce-scatters is left alone. In the others,
    any other collective stays serial, and nothing is in flight across it.

    The default schedule is that of `--fsdp-place-reshards`, `--fsdp-bucket-collectives` and
    `--fsdp-schedule-streams`, in this order. Pins change that of `micro_batch`. Neither
    depends on the machine.

    Under a budget, a search chooses for `micro_batch` the buckets, when each collective starts
    and is waited for, what stays gathered, when gradients are reduced, and which calls
    backward repeats. With spaces to offload to, it also chooses where each segment's state lies
    and is updated, and which activations are copied away and back. The pass declares the budget, or fails with the smallest that has a plan.
    The other functions get no buckets under a budget or pins, and no prefetch under a budget.
  }];
  let options = [
    MemoryBudgetOption, MachineOption, MicroBatchesOption, BusyRanksOption, ThreadsOption, WorkspaceOption,
    PinsOption, ArenaBytesOption, OffloadToOption, HostMemoryOption, ReshardAfterForwardOption, PrefetchOption,
    BucketBytesOption
  ];
}

def StageRules : Fsdp_Pass<"stage-rules"> {
  let summary = "Gives the functions of an update copies of their offloaded operands";
  let description = [{
    Needs the places that a plan has chosen. Each such operand is copied into one scratch
    buffer before the invocation, and back afterwards if the function writes it.
  }];
}

def PlanMemory : Fsdp_Pass<"plan-memory"> {
  let summary = "Gives every buffer its place in one arena";
  let description = [{
    Buffers are sized for the largest batch. Each is placed in the lowest gap among
    those that are alive at the same time on any stream: the largest first, unless
    an order that favours long lives gives a smaller arena.
    What is kept across micro-batches lies at the bottom, where `tables`, which may
    run between them, places nothing.
  }];
}

def VerifySchedule : Fsdp_Pass<"verify-schedule"> {
  let summary = "Proves that a scheduled and planned program is safe to run";
  let description = [{
    Changes nothing. It rejects

    - a collective or a copy without exactly one wait, or whose data is touched before it;
    - a use after reshard, and a gathered segment not resharded exactly once;
    - buffers that overlap while both are alive on any stream, or across micro-batches;
    - an arena that the budget has no room for;
    - in any sequence of modes, a gradient that is added to garbage, overwritten, left out
      or not summed over each axis exactly once, and weights that are read but not gathered;
    - a gradient that is not applied exactly once;
    - replicas or resident weights that an update would leave behind;
    - a matrix of Muon's that is not orthogonalised exactly once, after its step;
    - a tensor that is read after a call has overwritten it;
    - an early update of weights that are still to be gathered or read;
    - a result that is not all of a call's own storage, and a `backward` that does not take
      `forward`'s results, overwrites them, or reads what another forward may have changed;
    - an order of collectives that could differ between ranks.
  }];
}

def LowerKernels : Fsdp_Pass<"lower-kernels"> {
  let summary = "Lowers generated kernels to `vector` loops, or to NVVM";
  let description = [{
    A CPU kernel takes its share of the rows through all of its `linalg` ops, one
    row at a time. Transcendental functions become polynomials. On a GPU, threads
    take vectors as the kernel's `fsdp.tiling` says, and `exp`, `tanh` and `rsqrt`
    use the special function units. An update's kernel is one loop over a flat range
    of a shard, so that the runtime can call it for any chunk.
  }];
  let dependentDialects = [
    "::mlir::LLVM::LLVMDialect", "::mlir::NVVM::NVVMDialect", "::mlir::arith::ArithDialect",
    "::mlir::cf::ControlFlowDialect", "::mlir::math::MathDialect", "::mlir::scf::SCFDialect",
    "::mlir::vector::VectorDialect"];
  let options = [Option<"toLlvm", "to-llvm", "bool", "true", "Go on to the LLVM dialect">];
}

def LowerToLlvm : Fsdp_Pass<"lower-to-llvm"> {
  let summary = "Lowers a planned program to calls into the runtime's C interface";
  let description = [{
    Views become address arithmetic, modes branches, and the declarations a JSON manifest.
    The result defines `fsdpc_compiled_program`, as `fsdpc/program_abi.h` describes.
    An executable may hold a chain of programs, in which each points to the next,
    and all but the first have their number in their symbol's name.
  }];
  let dependentDialects = ["::mlir::LLVM::LLVMDialect"];
  let options = [
    Option<"firstStep", "first-step", "int64_t", "1", "The step from which this program runs">,
    Option<"number", "number", "unsigned", "0", "This program's place in the chain">,
    Option<"hasNext", "has-next", "bool", "false", "Whether another program follows">,
    Option<"cpuArch", "cpu-arch", "std::string", "", "The instructions that the kernels will be compiled to">
  ];
}

#endif
