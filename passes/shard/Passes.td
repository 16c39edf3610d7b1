// The passes of this phase. passes/Passes.td includes this file.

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
    their own. Outside the blocks, a parameter of 16 MiB or more makes a block of its module,
    so that an embedding and a head are gathered and reduced apart. The layout depends on nothing that changes during training.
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
    gathered segment, so nothing is copied after the gather. A segment that is only
    read as bf16 is gathered as bf16: from its stored copy if it is `rounded`, and otherwise
    after a copy that rounds the shard into its own place.

    A resident mesh gathers nothing: the view is of the stored segment, or of its rounded copy. Nor does a mesh
    with one shard, unless the weights must be rounded first, or may lie off the device.
  }];
  let options = [Option<"mayOffload", "may-offload", "bool", "false", "A plan may still offload any weights">];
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

def InsertStateGathers : Fsdp_Pass<"insert-state-gathers"> {
  let summary = "Adds the function that hands out the optimizer's state";
  let description = [{
    Needs padded segments. It gathers each state of each parameter that is in
    the optimizer, frozen or not, since a frozen one keeps what it had. With one
    shard it gathers nothing, and hands out the storage itself. A program for
    evaluation gets no such function.
  }];
}
