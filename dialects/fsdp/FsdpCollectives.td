#ifndef FSDPC_FSDP_COLLECTIVES_TD
#define FSDPC_FSDP_COLLECTIVES_TD

include "dialects/fsdp/FsdpBase.td"

//===----------------------------------------------------------------------===//
// Storage for whole segments
//===----------------------------------------------------------------------===//

class Fsdp_SegmentBufferOp<string mnemonic, dag flags = (ins), string flagsFormat = "">
    : Fsdp_Op<mnemonic, [Fsdp_SegmentBuffer, Allocates, UsesSymbols]> {
  let arguments = !con((ins FlatSymbolRefAttr:$segment, UnitAttr:$kept, OptionalAttr<DenseI64ArrayAttr>:$offsets), flags);
  let results = (outs Compute_DenseTensor:$result);
  let assemblyFormat = "$segment (`kept` $kept^)? (`at` $offsets^)?" # flagsFormat # " attr-dict `:` type($result)";
}

def Fsdp_WeightBufferOp : Fsdp_SegmentBufferOp<"weight_buffer"> {
  let summary = "Provides the storage into which a segment's weights are gathered";
  let description = [{
    Its contents start undefined. A `kept` buffer has what the step's earlier
    micro-batches left in it, in spite of its reshard.

    Constraints: the segment is padded, and the type is the segment's, or bf16 for f32.
  }];
}

def Fsdp_GradientBufferOp : Fsdp_SegmentBufferOp<"gradient_buffer", (ins UnitAttr:$in_shard),
                                                 " (`in_shard` $in_shard^)?"> {
  let summary = "Provides the unsharded storage into which a segment's gradients are written";
  let description = [{
    Its contents start undefined, or as zeros on a rank that has no micro-batch and so
    computes nothing. Padding, and the places of parameters without a gradient, are
    reduced like the rest and never read.

    A `kept` buffer is an accumulator. It has what the step's earlier micro-batches left in it.

    A buffer that is `in_shard` is the segment's gradient shard itself in the modes `only` and `first`.

    Constraints: the segment is padded, and the type is the segment's, but at least f32. In those
    two modes, a buffer that is `in_shard` goes only to that shard, which is whole and on the device.
  }];
}

def Fsdp_ResidentOp : Fsdp_Op<"resident", [MemoryEffects<[MemRead]>, Fsdp_Address, UsesSymbols]> {
  let summary = "Yields a whole segment's weights, or their rounded copy, where they are stored";
  let description = [{
    ```mlir
    %whole = fsdp.resident rounded @h.0 : bf16[64]
    ```

    Constraints: the mesh is resident or has one shard. For `weights`, the type is the segment's. For
    `rounded`, the segment is, and the type is bf16.
  }];
  let arguments = (ins Fsdp_Slot:$slot, FlatSymbolRefAttr:$segment);
  let results = (outs Compute_DenseTensor:$result);
  let assemblyFormat = "$slot $segment attr-dict `:` type($result)";
  let extraClassDeclaration = [{
    std::optional<Stored> getStored() { return Stored{getSlot(), getSegmentAttr()}; }
  }];
}

def Fsdp_ParameterViewOp : Fsdp_Op<"parameter_view", [Pure, View, UsesSymbols]> {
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

def Fsdp_ShardViewOp : Fsdp_Op<"shard_view", [Pure, View]> {
  let summary = "Sees this rank's place in a tensor that is split evenly over some axes";
  let description = [{
    ```mlir
    %own = fsdp.shard_view %whole over [shard] : bf16[64] -> bf16[32]
    ```

    Constraints: the axes are the mesh's, and the result is one part of the source.
  }];
  let arguments = (ins Compute_DenseTensor:$source, StrArrayAttr:$axes);
  let results = (outs Compute_DenseTensor:$result);
  let assemblyFormat = "$source `over` custom<Axes>($axes) attr-dict `:` type($source) `->` type($result)";
  let hasVerifier = 1;
}

def Fsdp_ReshardOp : Fsdp_Op<"reshard"> {
  let summary = "Gives up a gathered segment, leaving only the shard";
  let description = [{ Constraints: the operand is a weight buffer. }];
  let arguments = (ins Compute_DenseTensor:$gathered);
  let assemblyFormat = "$gathered attr-dict `:` type($gathered)";
  let hasVerifier = 1;
}

//===----------------------------------------------------------------------===//
// Collectives and copies
//===----------------------------------------------------------------------===//

def Fsdp_AllGatherOp : Fsdp_Collective<"all_gather", "Gathers", "Gathered"> {
  let summary = "Starts to fill each target with the sources of the ranks along some axes, in order";
  let description = [{
    ```mlir
    %shard = fsdp.read weights @h.0 : f32[32]
    %whole = fsdp.weight_buffer @h.0 : f32[64]
    %pending = fsdp.all_gather %shard to %whole over [shard] on gather : f32[32] -> f32[64]
    fsdp.wait %pending : <>
    ```

    A source may lie at the rank's own place in its target. Several pairs travel as one
    bucket. With `when`, the op runs only in those modes.

    Constraints: each source has a target of its dtype, with room for all ranks of the
    process group. An op that this one comes `after` is on the same stream.
  }];
}

def Fsdp_ReduceScatterOp : Fsdp_Collective<"reduce_scatter", "Reductions", "Scattered",
    (ins OptionalAttr<Fsdp_Modes>:$adding, UnitAttr:$updating),
    "(`adding` custom<Modes>($adding)^)? (`updating` $updating^)?"> {
  let summary = "Starts to sum the sources over some axes, and gives each rank its part of the sums";
  let description = [{
    ```mlir
    %shard = fsdp.read gradient @h.0 : f32[32]
    %pending = fsdp.reduce_scatter %buffer to %shard over [shard] adding [middle, last] on reduce
        : f32[64] -> f32[32]
    ```

    It may change its sources. It overwrites its targets, except in the modes of `adding`.
    With `updating`, in the mode `early`, it writes no target. It applies the optimizer's
    update with the sums instead.

    Constraints: each source is f32 or f64, and has a target of its dtype for one part of it.
    The targets of an op that is `updating` are gradient shards.
  }];
  let extraClassDeclaration = transferDeclarations # [{
    Modes getAddingModes() { return getAdding().value_or(Modes::None); }
  }];
  let verifierBody = "return verifyReduceScatter(*this);";
}

def Fsdp_AllReduceInPlaceOp : Fsdp_Transfer<"all_reduce_in_place", "Reductions"> {
  let summary = "Starts to replace tensors by their sums over some axes";
  let description = [{
    ```mlir
    %summed = fsdp.all_reduce_in_place %shard over [replica] when [only, last] after(%pending) on reduce : f32[32]
    ```

    Constraints: the tensors are f32 or f64.
  }];
  let arguments = !con((ins Arg<Variadic<Compute_DenseTensor>, "", [MemRead, MemWrite]>:$targets, StrArrayAttr:$axes),
                       placement);
  let assemblyFormat = "$targets `over` custom<Axes>($axes)" # whenSyntax # streamSyntax # [{
    `:` custom<TensorList>(type($targets))
  }];
  let extraClassDeclaration = transferDeclarations # [{
    ::mlir::OperandRange getSources() { return getTargets(); }
  }];
  let verifierBody = "return verifyCollective(*this, TargetSize::Equal);";
}

def Fsdp_CopyOp : Fsdp_Transfer<"copy", "None"> {
  let summary = "Starts to copy tensors on this rank";
  let description = [{
    ```mlir
    %own = fsdp.shard_view %whole over [shard] : bf16[64] -> bf16[32]
    %rounded = fsdp.copy %shard to %own on gather : f32[32] -> bf16[32]
    %pending = fsdp.all_gather %own to %whole over [shard] after(%rounded) on gather : bf16[32] -> bf16[64]
    ```

    It casts to each target's dtype. In the modes of `adding`, it adds to its targets.

    A copy is the only way to and from a tensor in the host's memory or on the disk. Of a
    parameter or a state, it moves this rank's part. Of a tensor whose size depends on the
    batch, it moves the storage that the present batch fills.

    Constraints: each source has a target with as many elements, or of its own type unless
    both are row-major and of constant shape.
  }];
  let arguments = !con((ins Arg<Variadic<Compute_Tensor>, "", [MemRead]>:$sources,
                            Arg<Variadic<Compute_Tensor>, "", [MemWrite]>:$targets,
                            OptionalAttr<Fsdp_Modes>:$adding), placement);
  let assemblyFormat =
      "$sources `to` $targets" # whenSyntax # "(`adding` custom<Modes>($adding)^)?" # streamSyntax # typesSyntax;
  let extraClassDeclaration = transferDeclarations # [{
    Modes getAddingModes() { return getAdding().value_or(Modes::None); }
    std::string getLabel();
  }];
  let verifierBody = "return verifyCopy(*this);";
}

def Fsdp_AllReduceOp : Fsdp_Op<"all_reduce", [
    Fsdp_Asynchronous,
    TypesMatchWith<"it yields the type of its operand", "value", "pending",
                   "::fsdpc::fsdp::PendingType::get($_self.getContext(), {$_self})">]> {
  let summary = "Starts to sum a tensor of f64 over some axes";
  let description = [{
    ```mlir
    %pending = fsdp.all_reduce %squares over [shard] : f64[]
    %sum = fsdp.wait %pending : <f64[]>
    ```

    With `maximum`, it takes that in place of the sum.

    Constraints: the tensor is row-major f64, and the axes are the mesh's.
  }];
  let arguments = (ins
    Compute_Tensor:$value, StrArrayAttr:$axes, UnitAttr:$maximum, OnStream:$stream,
    OptionalAttr<DenseI64ArrayAttr>:$offsets);
  let results = (outs Fsdp_Pending:$pending);
  let assemblyFormat = [{
    $value `over` custom<Axes>($axes) (`maximum` $maximum^)? (`on` $stream^)? (`at` $offsets^)?
    attr-dict `:` type($value)
  }];
  let extraClassDeclaration = [{
    Communicator getCommunicator() { return Communicator::Reductions; }
    int64_t getMovedBytes() { return countBytes(getValue().getType()); }
  }];
  let hasVerifier = 1;
}

def Fsdp_ExchangeOp : Fsdp_Op<"exchange", [Fsdp_Asynchronous]> {
  let summary = "Starts a collective that the model or its loss asks for, among all ranks";
  let description = [{
    ```mlir
    %pending = fsdp.exchange all_gather %z : f32[8] -> <f32[24], f32[8]>
    %all, %staging = fsdp.wait %pending : <f32[24], f32[8]>
    ```

    It yields the result, and the staging buffer through which it has sent the operand.
    A rank that has no micro-batch, or has failed, sends zeros. The shapes are constant, so
    neither a rank's batch nor its data can change what it sends: capture pads a tensor to
    its bound. Sums run on the stream of the reductions, and the others on that of the gathers.

    Constraints: the staging buffer has the operand's type. `all_gather` yields the operand
    of each rank, `reduce_scatter` one of as many equal parts, and the others the operand's
    type. Sums are of f32 or f64, and a maximum of f64. Only `broadcast` names a rank, which
    the mesh has.
  }];
  let arguments = (ins
    Fsdp_ExchangeKind:$kind, Compute_DenseTensor:$value, OptionalAttr<I64Attr>:$root,
    OptionalAttr<DenseI64ArrayAttr>:$offsets);
  let results = (outs Fsdp_Pending:$pending);
  let assemblyFormat = "$kind $value (`from` $root^)? (`at` $offsets^)? attr-dict `:` type($value) `->` type($pending)";
  let extraClassDeclaration = [{
    bool reduces() { return getKind() >= ExchangeKind::AllReduce; }
    Stream getStream() { return reduces() ? Stream::Reduce : Stream::Gather; }
    Communicator getCommunicator() { return reduces() ? Communicator::Reductions : Communicator::Gathers; }
    int64_t getMovedBytes() { return std::max(countBytes(getValue().getType()), countBytes(getPending().getType().getTypes()[0])); }
    std::string getLabel() { return "the model's " + stringifyExchangeKind(getKind()).str(); }
  }];
  let hasVerifier = 1;
}

// A collective on activations. It runs on the stream of the gathers, and yields one tensor.
class Fsdp_ActivationCollective<string mnemonic> : Fsdp_Op<mnemonic, [Fsdp_Asynchronous]> {
  let results = (outs Res<Fsdp_Pending, "", [MemWrite]>:$pending);
  code common = [{
    Stream getStream() { return Stream::Gather; }
    Communicator getCommunicator() { return Communicator::Gathers; }
    int64_t getMovedBytes() { return countBytes(getPending().getType().getTypes()); }
    compute::TensorType getResultType() { return ::llvm::cast<compute::TensorType>(getPending().getType().getTypes()[0]); }
  }];
  let hasVerifier = 1;
}

def Fsdp_ShuffleOp : Fsdp_ActivationCollective<"shuffle"> {
  let summary = "Starts to join one dimension from the ranks' parts, and perhaps to split another";
  let description = [{
    ```mlir
    // An all-gather, an all-to-all, and the first half of a reduce-scatter.
    %0 = fsdp.shuffle %x over "tensor" joins 1 : f32[s0, 4, 8] -> <f32[s0, 8, 8]>
    %1 = fsdp.shuffle %q over "context" joins 1 folded splits 0 : f32[4, 8, 6] -> <f32[2, 16, 6]>
    %2 = fsdp.shuffle %y over "tensor" joins 0 splits 1 : f32[1, 8] -> <f32[2, 4]>
    ```

    A dimension is cut into a chunk for each rank, all of one size apart from the last, which are
    smaller or empty. `folded` cuts it into twice as many. The first rank's part is then the first chunk
    and the last, and so on, which balances causal attention.

    Joining and splitting dimension 0 of a matrix *regroups*. The operand's rows are the rank's chunk of each of so many sections of a
    range, and the result's rows those of another number of sections. So a slab becomes a part of each third of a fused weight.

    ```mlir
    %3 = fsdp.shuffle %w over "tensor" joins 0 splits 0 : f32[1, 24] -> <f32[3, 8]>
    ```

    Sizes may depend on the batch along the axes of a pool, whose ranks all have the same one.
    With `idle_zeros`, a rank that has no micro-batch sends zeros.

    Constraints: the tensors are row-major, of one dtype, and equal in the other dimensions. No size
    is computed, and over `expert` all are the same for every batch. Regrouping keeps a constant number of elements.
  }];
  let arguments = (ins
    Arg<Compute_Tensor, "", [MemRead]>:$value, StrAttr:$axis, I64Attr:$joined, UnitAttr:$foldsJoined,
    OptionalAttr<I64Attr>:$split, UnitAttr:$foldsSplit, UnitAttr:$idleSendsZeros,
    OptionalAttr<DenseI64ArrayAttr>:$offsets);
  let assemblyFormat = [{
    $value `over` $axis `joins` $joined (`folded` $foldsJoined^)? (`splits` $split^)? (`into_folded` $foldsSplit^)?
    (`idle_zeros` $idleSendsZeros^)? (`at` $offsets^)? attr-dict `:` type($value) `->` type($pending)
  }];
  let extraClassDeclaration = common # [{
    bool regroups() { return getSplit() == getJoined(); }
    /// The sizes with the joined dimension and the split one both whole or, if it regroups, those of both tensors.
    ::llvm::SmallVector<::mlir::AffineExpr> getWholeSizes() {
      auto sizes = ::llvm::to_vector(getValue().getType().getSizes());
      if (regroups())
        ::llvm::append_range(sizes, getResultType().getSizes());
      else
        sizes[getJoined()] = getResultType().getSizes()[getJoined()];
      return sizes;
    }
    std::string getLabel() { return ("shuffle over " + getAxis()).str(); }
  }];
}

def Fsdp_DispatchOp : Fsdp_ActivationCollective<"dispatch"> {
  let summary = "Starts to send rows to the ranks of their experts, or back";
  let description = [{
    ```mlir
    %0 = fsdp.dispatch %rows by %ends route 5 : f32[s0 * 2, 8], i32[2, 4] -> <f32[s5, 8]>
    %1 = fsdp.dispatch back %results by %ends route 5 : f32[s5, 8], i32[2, 4] -> <f32[s0 * 2, 8]>
    ```

    A rank's own rows are sorted by expert, and its row of `ends` says where each expert's end. It
    receives the rows of its experts, sorted by expert and then by rank. None is dropped. The
    route is the computed dimension that counts those. The host waits for `ends` once for each route.

    Constraints: the mesh has the axis `expert`, and `ends` an i32 for each of its ranks and each expert.
    Both tensors are row-major matrices with equal rows of constant size. The experts' side has the route's rows.
  }];
  let arguments = (ins
    UnitAttr:$goesBack, Arg<Compute_Tensor, "", [MemRead]>:$value, Arg<Compute_DenseTensor, "", [MemRead]>:$ends,
    I64Attr:$route, OptionalAttr<DenseI64ArrayAttr>:$offsets);
  let assemblyFormat = [{
    (`back` $goesBack^)? $value `by` $ends `route` $route (`at` $offsets^)? attr-dict
    `:` type($value) `,` type($ends) `->` type($pending)
  }];
  let extraClassDeclaration = common # [{
    /// The type of the rank's own rows.
    compute::TensorType getOwnType() { return getGoesBack() ? getResultType() : getValue().getType(); }
  }];
}

def Fsdp_WaitOp : Fsdp_Op<"wait"> {
  let summary = "Holds the compute stream until a collective or a copy has finished";
  let description = [{
    It also waits for the ops that this one comes after. A collective that failed
    reports its error here.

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

#endif
