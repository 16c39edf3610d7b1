#ifndef FSDPC_FSDP_UPDATE_OPS_TD
#define FSDPC_FSDP_UPDATE_OPS_TD

include "dialects/fsdp/FsdpRules.td"

def Fsdp_OptimizerStepOp : Fsdp_Op<"optimizer_step", [
    Allocates, Overwrites, Fsdp_ShardUser, AttrSizedOperandSegments, UsesSymbols]> {
  let summary = "Applies the rules to the parameters that have a gradient";
  let description = [{
    Gradients are sums over `count` samples. The step yields the sum of the squares
    of the gradients that the rules see.

    ```mlir
    %squares = fsdp.optimizer_step of [@root, @h.0] count %count scaled_by %scale unless %skip
    ```

    With `of`, it covers this rank's shards of those segments, and runs only the rules
    that are kernels. Those see the gradients times `scaled_by`, which stands for
    both the division and any clipping. Nothing changes if `unless` is not 0.
  }];
  let arguments = (ins
    OptionalAttr<FlatSymbolRefArrayAttr>:$segments,
    Compute_Number:$count,
    Optional<Compute_Number>:$scale,
    Optional<Compute_Number>:$skip,
    OptionalAttr<DenseI64ArrayAttr>:$offsets);
  let results = (outs Compute_Number:$squares);
  let assemblyFormat = [{
    (`of` $segments^)? `count` $count (`scaled_by` $scale^)? (`unless` $skip^)? (`at` $offsets^)? attr-dict
  }];
}

def Fsdp_GradientSquaresOp : Fsdp_Op<"gradient_squares", [Allocates, Fsdp_ShardUser, UsesSymbols]> {
  let summary = "Yields what an optimizer step would, and changes nothing";
  let arguments = (ins
    OptionalAttr<FlatSymbolRefArrayAttr>:$segments,
    Compute_Number:$scale,
    OptionalAttr<DenseI64ArrayAttr>:$offsets);
  let results = (outs Compute_Number:$squares);
  let assemblyFormat = "(`of` $segments^)? `scaled_by` $scale (`at` $offsets^)? attr-dict";
}

def Fsdp_AppliedSquaresOp : Fsdp_Op<"applied_squares", [Allocates]> {
  let summary = "Yields the sum of the squares of the gradients that this rank's reductions have applied";
  let description = [{ Constraints: it stands in the function `early_update`. }];
  let arguments = (ins OptionalAttr<DenseI64ArrayAttr>:$offsets);
  let results = (outs Compute_Number:$squares);
  let assemblyFormat = "(`at` $offsets^)? attr-dict";
  let hasVerifier = 1;
}

def Fsdp_ReadGuardOp : Fsdp_Op<"read_guard", [MemoryEffects<[MemRead]>, Fsdp_Address]> {
  let summary = "Yields the step's maximum norm, or 0, and whether a step that is not finite is skipped";
  let description = [{ Constraints: the result is f64[2]. }];
  let results = (outs Compute_DenseTensor:$result);
  let assemblyFormat = "attr-dict `:` type($result)";
  let hasVerifier = 1;
}

def Fsdp_ReadOp : Fsdp_Op<"read", [MemoryEffects<[MemRead]>, Fsdp_Address, UsesSymbols]> {
  let summary = "Yields this rank's part of a segment, a parameter or a state, where it is stored";
  let description = [{
    ```mlir
    %shard = fsdp.read weights @h.0 : f32[32]
    %g = fsdp.read gradient @w : f32[32]
    %rows = fsdp.read state @"w/rows" : f32[6, 1]
    ```

    The type of a sharded tensor is that of the largest part.

    Constraints: the type has the stored dtype, and no more elements than the whole. State
    is no number of the host's. For a segment, which must be padded, the type is its shard's.
  }];
  let arguments = (ins Fsdp_Slot:$slot, FlatSymbolRefAttr:$tensor);
  let results = (outs Compute_DenseTensor:$result);
  let assemblyFormat = "$slot $tensor attr-dict `:` type($result)";
  let extraClassDeclaration = [{
    std::optional<Stored> getStored() { return Stored{getSlot(), getTensorAttr()}; }
  }];
}

def Fsdp_NumbersOp : Fsdp_Op<"numbers", [MemoryEffects<[MemRead]>, Fsdp_Address]> {
  let summary = "Yields the numbers that the host has computed for an application of a rule";
  let description = [{ Applications are numbered through all the module's rules. }];
  let arguments = (ins ConfinedAttr<I64Attr, [IntNonNegative]>:$application);
  let results = (outs Compute_DenseTensor:$result);
  let assemblyFormat = "`for` $application attr-dict `:` type($result)";
}

def Fsdp_ScratchOp : Fsdp_Op<"scratch", [Allocates]> {
  let summary = "Provides a buffer whose contents start undefined";
  let description = [{
    ```mlir
    %spill = fsdp.scratch in disk : f32[s0, 512]
    ```

    The host's memory and the disk each have an arena of their own. An `exclusive` buffer
    shares its bytes with no other of its function, and so leaves their places as they were.
  }];
  let arguments = (ins OptionalAttr<DenseI64ArrayAttr>:$offsets, InSpace:$space, UnitAttr:$exclusive);
  let results = (outs Compute_Tensor:$result);
  let assemblyFormat = "(`in` $space^)? (`exclusive` $exclusive^)? (`at` $offsets^)? attr-dict `:` type($result)";
}

def Fsdp_InvokeOp : Fsdp_Op<"invoke", [Overwrites]> {
  let summary = "Runs an earlier function of the program";
  let description = [{
    ```mlir
    fsdp.invoke "rule0.part1"(%w, %g) for 3 part [48, 32, 16] : f32[32], f32[32]
    ```

    With `for`, it does so only in a step in which that application of a rule applies,
    and with `on`, only on that rank. `part [elements, size, offset]` is a split, as
    `fsdp.state` has it. The function then runs for this rank's part, if that is not empty.
    The function's arena lies above the caller's own buffers, `at` this offset.

    Constraints: each operand has its argument's dtype and at least its bytes. A
    function for parts gets a split whose parts fit it, and no other gets one. `on` needs `for`.
  }];
  let arguments = (ins
    StrAttr:$callee,
    Variadic<Compute_Tensor>:$tensors,
    OptionalAttr<ConfinedAttr<I64Attr, [IntNonNegative]>>:$application,
    OptionalAttr<ConfinedAttr<I64Attr, [IntNonNegative]>>:$rank,
    OptionalAttr<DenseI64ArrayAttr>:$part,
    OptionalAttr<I64Attr>:$arenaOffset);
  let assemblyFormat = [{
    $callee `(` $tensors `)` (`for` $application^)? (`on` $rank^)? (`part` $part^)? (`at` $arenaOffset^)? attr-dict
    `:` custom<TensorList>(type($tensors))
  }];
}

def Fsdp_StoreOp : Fsdp_Op<"store", [Overwrites, AllTypesMatch<["value", "target"]>]> {
  let summary = "Copies a tensor into an argument of its function";
  let description = [{ Constraints: the target is an argument. }];
  let arguments = (ins Compute_Tensor:$value, Compute_Tensor:$target);
  let assemblyFormat = "$value `to` $target attr-dict `:` type($value)";
  let hasVerifier = 1;
}

class Fsdp_OwnerCollective<string mnemonic> : Fsdp_Op<mnemonic, [Fsdp_Asynchronous, SameVariadicOperandSize]> {
  let arguments = (ins
    Variadic<Compute_DenseTensor>:$parts,
    Variadic<Compute_DenseTensor>:$wholes,
    DenseI64ArrayAttr:$applications,
    DenseI64ArrayAttr:$ranks,
    DenseI64ArrayAttr:$splits,
    OnStream:$stream);
  let results = (outs Fsdp_EmptyPending:$pending);
  let assemblyFormat = [{
    `parts` `(` $parts `)` `wholes` `(` $wholes `)` `for` $applications `by` $ranks `split` $splits (`on` $stream^)?
    attr-dict `:` custom<TensorList>(type($parts)) `->` custom<TensorList>(type($wholes))
  }];
  let extraClassDeclaration = [{
    Communicator getCommunicator() { return Communicator::Gathers; }
    int64_t getMovedBytes() { return countBytes(getWholes().getTypes()); }
    ::llvm::ArrayRef<int64_t> getSplitOf(size_t entry) {
      const size_t width = getSplits().size() / getParts().size();
      return getSplits().slice(entry * width, width);
    }
  }];
  let hasVerifier = 1;
}

def Fsdp_GatherOp : Fsdp_OwnerCollective<"gather"> {
  let summary = "Starts to bring the parts of each tensor together on one rank";
  let description = [{
    ```mlir
    %pending = fsdp.gather parts(%a, %b) wholes(%x, %y) for [0, 1] by [0, 1] split [32, 16, 32, 64]
        : f32[32], f32[32] -> f32[48], f32[48]
    ```

    Each tensor has an application of a rule, without which it is left out, a rank,
    and the size and the offset of a split. Wholes for different ranks may overlap.

    Constraints: each tensor has all of those, its rank is one of the mesh, and its part
    has the whole's dtype and room for any rank's elements.
  }];
}

def Fsdp_ScatterOp : Fsdp_OwnerCollective<"scatter"> {
  let summary = "Starts to hand each rank its part of tensors that one rank has";
  let description = [{
    It is the reverse of `fsdp.gather`, and reaches all replicas. With a split of size
    0, each rank gets the whole.
  }];
}

def Fsdp_StateGatherOp : Fsdp_Op<"state_gather", [Fsdp_Asynchronous, UsesSymbols]> {
  let summary = "Starts to gather optimizer state in its own shapes";
  let description = [{
    Each rank sends the part that it owns, which may be nothing. State that no rule
    has set yet is left out at run time, alike on all ranks.

    ```mlir
    %pending = fsdp.state_gather [@"w/average", @"b/average"] : <f32[6, 8], f32[6]>
    ```

    Constraints: each state has a tensor of its type.
  }];
  let arguments = (ins FlatSymbolRefArrayAttr:$states, OnStream:$stream, OptionalAttr<DenseI64ArrayAttr>:$offsets);
  let results = (outs Fsdp_Pending:$pending);
  let assemblyFormat = "$states (`on` $stream^)? (`at` $offsets^)? attr-dict `:` type($pending)";
  let extraClassDeclaration = [{
    Communicator getCommunicator() { return Communicator::Gathers; }
    int64_t getMovedBytes() { return countBytes(getType().getTypes()); }
  }];
}

#endif
