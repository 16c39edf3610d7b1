// The passes of this phase. passes/Passes.td includes this file.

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

def MoveFactors : Fsdp_Pass<"move-factors"> {
  let summary = "Moves a constant factor to a much smaller tensor of the same matmul";
  let description = [{
    A float32 or bf16 tensor that is multiplied by a number, as LoRA's update and its gradient are, loses that
    factor if a matmul makes it or if only matmuls read it. Each gets the factor on a tensor that is at
    least 8 times as small.

    ```mlir
    %y = compute.call "aten.mm"(%h, %b) : (f32[s0, 4], f32[4, 64]) -> f32[s0, 64]
    %z = compute.call "aten.mul.Tensor"(%y, 0.5) : (f32[s0, 64]) -> f32[s0, 64]
    // becomes
    %half = compute.call "aten.mul.Tensor"(%h, 0.5) : (f32[s0, 4]) -> f32[s0, 4]
    %z = compute.call "aten.mm"(%half, %b) : (f32[s0, 4], f32[4, 64]) -> f32[s0, 64]
    ```
  }];
}

def FoldProducts : Fsdp_Pass<"fold-products"> {
  let summary = "Lets matmuls and embedding gradients add to what is there";
  let description = [{
    The sum of a matmul, or of an embedding's gradient, and a tensor that serves
    nothing else becomes `fsdpc.add_product` or `fsdpc.add_rows`. The sum is in float32 or,
    for two matmuls on CUDA, in bf16. Of two matmuls, the one with the longer sums adds, since
    its arithmetic hides the read.

    A matmul of 16 bits that is widened to be a gradient becomes `fsdpc.product`.
    Neighbouring casts of one tensor are made once.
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

    For CUDA, weights' gradients that read a recomputed tensor wait for the next kernel
    that reads its sources, which then yields that tensor too. A large elementwise call
    is a kernel even alone, and a gradient that is summed in f32 is not rounded to bf16 in between.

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
    parameters and constants again. What it needs of the batch, the buffers and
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

def StoreInPlace : Fsdp_Pass<"store-in-place"> {
  let summary = "Has calls write straight into the arguments that their results are stored to";
  let description = [{
    It does so where nothing reads the argument afterwards, and the call either does not
    read it or is a kernel that may overwrite it. Any other `fsdp.store` becomes a copy.
  }];
}
