// The passes of this phase. passes/Passes.td includes this file.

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
