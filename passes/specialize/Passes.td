// The passes of this phase. passes/Passes.td includes this file.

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
