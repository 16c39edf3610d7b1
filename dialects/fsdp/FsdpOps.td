#ifndef FSDPC_FSDP_OPS_TD
#define FSDPC_FSDP_OPS_TD

include "dialects/fsdp/FsdpUpdateOps.td"

//===----------------------------------------------------------------------===//
// What capture writes
//===----------------------------------------------------------------------===//

def Fsdp_ReadBatchOp : Fsdp_Op<"read_batch", [Pure]> {
  let summary = "Yields a tensor of this rank's micro-batch";
  let description = [{ Constraints: the key is declared, with this type. }];
  let arguments = (ins StrAttr:$key);
  let results = (outs Compute_Tensor:$result);
  let assemblyFormat = "$key attr-dict `:` type($result)";
  let hasVerifier = 1;
}

def Fsdp_ReadParameterOp : Fsdp_Op<"read_parameter", [Pure, UsesSymbols]> {
  let summary = "Yields a whole parameter, before sharding";
  let description = [{ Constraints: the type is the parameter's, or bf16 for one of real numbers. }];
  let arguments = (ins FlatSymbolRefAttr:$parameter);
  let results = (outs Compute_DenseTensor:$result);
  let assemblyFormat = "$parameter attr-dict `:` type($result)";
}

def Fsdp_ReadBufferOp : Fsdp_Op<"read_buffer", [MemoryEffects<[MemRead]>, UsesSymbols]> {
  let summary = "Yields this rank's copy of a buffer";
  let description = [{ Constraints: the type is the buffer's. }];
  let arguments = (ins FlatSymbolRefAttr:$buffer);
  let results = (outs Compute_DenseTensor:$result);
  let assemblyFormat = "$buffer attr-dict `:` type($result)";
}

def Fsdp_WriteBufferOp : Fsdp_Op<"write_buffer", [UsesSymbols]> {
  let summary = "Replaces this rank's copy of a buffer";
  let description = [{ Constraints: the type is the buffer's, and it is no constant. }];
  let arguments = (ins Compute_DenseTensor:$value, FlatSymbolRefAttr:$buffer);
  let assemblyFormat = "$value `to` $buffer attr-dict `:` type($value)";
}

def Fsdp_BackwardOp : Fsdp_Op<"backward"> {
  let summary = "Marks where the forward pass ends and the backward pass begins";
  let assemblyFormat = "attr-dict";
}

def Fsdp_GradientOp : Fsdp_Op<"gradient", [UsesSymbols]> {
  let summary = "States that a tensor is a parameter's gradient for this micro-batch";
  let description = [{
    It moves no data. Once reductions are inserted, the tensor lies at the
    parameter's place in a gradient buffer.

    Constraints: the shape is the parameter's, and so is the dtype, but at least f32.
  }];
  let arguments = (ins Compute_Tensor:$value, FlatSymbolRefAttr:$parameter);
  let assemblyFormat = "$value `of` $parameter attr-dict `:` type($value)";
}

def Fsdp_TallyOp : Fsdp_Op<"tally"> {
  let summary = "Adds a micro-batch's sum and count to the step's totals";
  let arguments = (ins StrAttr:$name, Compute_Number:$sum, Compute_Number:$count);
  let assemblyFormat = "$name `sum` $sum `count` $count attr-dict";
}

def Fsdp_ReadCountsOp : Fsdp_Op<"read_counts", [MemoryEffects<[MemRead]>]> {
  let summary = "Yields the step's counts";
  let description = [{
    Counts are sums over the batch that backward needs, such as how many labels
    each term of the loss has. They are zero when a step begins. The function
    `count` adds each micro-batch's, and `sum_counts` sums them over the ranks. So
    `micro_batch` and `update` see those of the global batch.

    ```mlir
    fsdp.func "count" {
      %before = fsdp.read_counts : f64[2]
      %after = compute.call "aten.add.Tensor"(%before, %own) : (f64[2], f64[2]) -> f64[2]
      fsdp.write_counts %after : f64[2]
    }
    ```

    Constraints: the variant's function `count` writes counts of this type.
  }];
  let results = (outs Compute_DenseTensor:$result);
  let assemblyFormat = "attr-dict `:` type($result)";
  let hasVerifier = 1;
}

def Fsdp_WriteCountsOp : Fsdp_Op<"write_counts"> {
  let summary = "Replaces this rank's counts";
  let description = [{
    Constraints: they are a vector of f64, of one length in a variant, and only
    `count` and `sum_counts` write them.
  }];
  let arguments = (ins Compute_DenseTensor:$value);
  let assemblyFormat = "$value attr-dict `:` type($value)";
  let hasVerifier = 1;
}

def Fsdp_TotalsOp : Fsdp_Op<"totals"> {
  let summary = "Yields the sum and the count of each tally, in the order of the tallies";
  let description = [{
    They cover the global batch or, with `local`, this rank's micro-batches.

    Constraints: the result holds two f64 for each tally in the function's variant.
  }];
  let arguments = (ins UnitAttr:$local, OptionalAttr<DenseI64ArrayAttr>:$offsets);
  let results = (outs Compute_DenseTensor:$result);
  let assemblyFormat = "(`local` $local^)? (`at` $offsets^)? attr-dict `:` type($result)";
  let hasVerifier = 1;
}

def Fsdp_ReportOp : Fsdp_Op<"report"> {
  let summary = "Hands a number to the caller of the step";
  let arguments = (ins Compute_Number:$value, StrAttr:$name);
  let assemblyFormat = "$value `as` $name attr-dict";
}

def Fsdp_EmitOp : Fsdp_Op<"emit", [UsesSymbols]> {
  let summary = "Hands a whole parameter or a whole state to the caller";
  let description = [{
    The caller copies or writes it at once. State that no rule has set yet is skipped.

    Constraints: the type is the declared one.
  }];
  let arguments = (ins Compute_DenseTensor:$value, FlatSymbolRefAttr:$tensor);
  let assemblyFormat = "$value `as` $tensor attr-dict `:` type($value)";
}

//===----------------------------------------------------------------------===//
// What the passes insert
//===----------------------------------------------------------------------===//

def Fsdp_AllGatherOp : Fsdp_Op<"all_gather", [Fsdp_Collective, UsesSymbols]> {
  let summary = "Starts to gather whole segments from their shards";
  let description = [{
    ```mlir
    %pending = fsdp.all_gather [@h.0] on gather : <f32[64]>
    %whole = fsdp.wait %pending : <f32[64]>
    ```

    A segment of f32 may be gathered as bf16. If it is `rounded`, each rank sends
    its stored copy. Otherwise it first rounds its shard into its place in the result.

    With `once`, only a step's first micro-batch gathers. The results keep their
    place and their contents for the others, in spite of their reshard.

    Constraints: the segments are padded and distinct, and the result lists their types.
  }];
  let arguments = (ins
    FlatSymbolRefArrayAttr:$segments, OnStream:$stream, OptionalAttr<DenseI64ArrayAttr>:$offsets, UnitAttr:$once);
  let results = (outs Fsdp_Pending:$pending);
  let assemblyFormat = "$segments (`once` $once^)? (`on` $stream^)? (`at` $offsets^)? attr-dict `:` type($pending)";
}

def Fsdp_ReduceScatterOp : Fsdp_Op<"reduce_scatter", [Fsdp_Collective, UsesSymbols]> {
  let summary = "Starts to sum gradient buffers over the ranks, into the gradient shards";
  let description = [{
    The sum is over the ranks of one replica; if that is one rank, nothing is
    sent. A step's first micro-batch overwrites the shards; later ones add to them.

    ```mlir
    %pending = fsdp.reduce_scatter %buffer to [@h.0] on reduce : f32[64]
    ```

    With `once`, only a step's last micro-batch sends anything. The others add
    their buffers to whole sums of this rank's own, which lie `at` these offsets.

    With `across_replicas`, a step's last micro-batch goes on to sum each shard over
    the replicas, in place.

    Constraints: the segments are padded and distinct, and each has a buffer for its
    gradients. `across_replicas` needs a mesh that has replicas.
  }];
  let arguments = (ins
    Variadic<Compute_DenseTensor>:$buffers,
    FlatSymbolRefArrayAttr:$segments,
    OnStream:$stream,
    UnitAttr:$once,
    UnitAttr:$acrossReplicas,
    OptionalAttr<DenseI64ArrayAttr>:$offsets);
  let results = (outs Fsdp_EmptyPending:$pending);
  let assemblyFormat = [{
    $buffers `to` $segments (`once` $once^)? (`across_replicas` $acrossReplicas^)?
    (`on` $stream^)? (`at` $offsets^)? attr-dict `:` custom<TensorList>(type($buffers))
  }];
}

def Fsdp_AllReduceOp : Fsdp_Op<"all_reduce", [
    Fsdp_Collective,
    TypesMatchWith<"it yields the type of its operand", "value", "pending",
                   "::fsdpc::fsdp::PendingType::get($_self.getContext(), {$_self})">]> {
  let summary = "Starts to sum a tensor over the ranks";
  let description = [{
    With `in_replica`, the sum is over the ranks of this rank's replica only.
    With `maximum`, it takes that in place of the sum.

    Constraints: the tensor is row-major f64.
  }];
  let arguments = (ins
    Compute_Tensor:$value, UnitAttr:$inReplica, UnitAttr:$maximum, OnStream:$stream,
    OptionalAttr<DenseI64ArrayAttr>:$offsets);
  let results = (outs Fsdp_Pending:$pending);
  let assemblyFormat = [{
    $value (`in_replica` $inReplica^)? (`maximum` $maximum^)? (`on` $stream^)? (`at` $offsets^)?
    attr-dict `:` type($value)
  }];
  let hasVerifier = 1;
}

def Fsdp_AllGatherResidentOp : Fsdp_Op<"all_gather_resident", [Fsdp_Collective, UsesSymbols]> {
  let summary = "Starts to bring the other ranks' updated shards into the resident weights";
  let description = [{
    It then renews the copy of each segment that is `rounded`.

    Constraints: the segments are padded and distinct, and the mesh is resident.
  }];
  let arguments = (ins FlatSymbolRefArrayAttr:$segments, OnStream:$stream);
  let results = (outs Fsdp_EmptyPending:$pending);
  let assemblyFormat = "$segments (`on` $stream^)? attr-dict";
}

def Fsdp_ResidentOp : Fsdp_Op<"resident", [MemoryEffects<[MemRead]>, UsesSymbols]> {
  let summary = "Yields a whole segment where it is stored, in place of a gather";
  let description = [{
    Constraints: the mesh is resident, and the type is the segment's. Or the type is
    bf16, the segment is `rounded`, and the mesh is resident or has one shard.
  }];
  let arguments = (ins FlatSymbolRefAttr:$segment);
  let results = (outs Compute_DenseTensor:$result);
  let assemblyFormat = "$segment attr-dict `:` type($result)";
}

def Fsdp_TableOp : Fsdp_Op<"table", [MemoryEffects<[MemRead]>]> {
  let summary = "Yields storage that keeps its contents from step to step";
  let description = [{
    The function `tables` writes it, whenever the batch's shape or a buffer that
    it reads has changed. Other functions only read it.
  }];
  let arguments = (ins I64Attr:$number);
  let results = (outs Compute_Tensor:$result);
  let assemblyFormat = "$number attr-dict `:` type($result)";
}

def Fsdp_AllowUpdatesOp : Fsdp_Op<"allow_updates"> {
  let summary = "Lets each later reduction apply the optimizer's update itself";
  let description = [{
    They do so in a step of one micro-batch that neither clips nor may be skipped.
    This op then sums the loss's count over the ranks, with whether any has failed,
    and the later `fsdp.optimizer_step` only yields the sum of squares.
  }];
  let assemblyFormat = "attr-dict";
}

def Fsdp_WaitOp : Fsdp_Op<"wait"> {
  let summary = "Holds the compute stream until a collective has finished";
  let description = [{
    A collective that failed reports its error here.

    Constraints: the results are the pending value's tensors.
  }];
  let arguments = (ins Fsdp_Pending:$pending);
  let results = (outs Variadic<Compute_Tensor>:$values);
  let builders = [OpBuilder<(ins "::mlir::Value":$pending), [{
    build($_builder, $_state, ::llvm::cast<PendingType>(pending.getType()).getTypes(), pending);
  }]>];
  let assemblyFormat = "$pending attr-dict `:` custom<Awaited>(type($pending), type($values))";
  let hasVerifier = 1;
}

def Fsdp_ReshardOp : Fsdp_Op<"reshard"> {
  let summary = "Gives up a gathered segment, leaving only the shard";
  let description = [{ Constraints: the operand comes from an all-gather's wait. }];
  let arguments = (ins Compute_DenseTensor:$gathered);
  let assemblyFormat = "$gathered attr-dict `:` type($gathered)";
  let hasVerifier = 1;
}

def Fsdp_GradientBufferOp : Fsdp_Op<"gradient_buffer", [UsesSymbols]> {
  let summary = "Provides the unsharded storage into which a segment's gradients are written";
  let description = [{
    Its contents start undefined. Padding, and the places of parameters without
    a gradient, are reduced like the rest and never read.

    Constraints: the type is the segment's, but at least f32.
  }];
  let arguments = (ins FlatSymbolRefAttr:$segment, OptionalAttr<DenseI64ArrayAttr>:$offsets);
  let results = (outs Compute_DenseTensor:$result);
  let assemblyFormat = "$segment (`at` $offsets^)? attr-dict `:` type($result)";
}

def Fsdp_ParameterViewOp : Fsdp_Op<"parameter_view", [Pure, UsesSymbols]> {
  let summary = "Sees a parameter's place in a whole segment or in its gradient buffer";
  let description = [{
    ```mlir
    %w = fsdp.parameter_view @w in %whole : f32[64] -> f32[6, 8]
    ```

    Constraints: the source is the segment that holds the parameter, and the
    result has the parameter's shape and the source's dtype.
  }];
  let arguments = (ins FlatSymbolRefAttr:$parameter, Compute_DenseTensor:$source);
  let results = (outs Compute_DenseTensor:$result);
  let assemblyFormat = "$parameter `in` $source attr-dict `:` type($source) `->` type($result)";
}

#endif
