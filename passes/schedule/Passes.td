// The passes of this phase. passes/Passes.td includes this file.

def UpdateEarly : Fsdp_Pass<"update-early"> {
  let summary = "Lets reductions apply the update, so that no gradient shard is stored";
  let description = [{
    Needs the serial schedule. It inserts `fsdp.allow_updates`, marks each reduction
    as `updating`, and moves it behind the tallies and the last read of its segments'
    stored weights. It adds `early_update`, which is `update` without the optimizer's step.

    It leaves a program alone that has replicas, resident weights or Muon, or that
    computes the gradients' divisor after the last micro-batch. So it does if backward
    calls an operator that might fail: a failed step must change no weight.
    One that takes indices cannot, if earlier calls have shown those to be in range.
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

def WriteShards : Fsdp_Pass<"write-shards"> {
  let summary = "Has a step's first gradients written straight into shards that are whole";
  let description = [{
    Needs a schedule. On a lone rank, and under `no_shard`, a reduce-scatter only copies. Its gradient
    buffers are marked `in_shard`, so that nothing is left to copy in the modes `only` and `first`.
  }];
}

def PlanMemory : Fsdp_Pass<"plan-memory"> {
  let summary = "Gives every buffer its place in one arena";
  let description = [{
    Buffers are sized for the largest batch. Each is placed in the lowest gap among
    those that are alive at the same time on any stream: the largest first, unless
    an order that favours long lives gives a smaller arena.
    What is kept across micro-batches lies at the bottom.
  }];
}
