#ifndef FSDPC_FSDP_OPS_TD
#define FSDPC_FSDP_OPS_TD

include "dialects/fsdp/FsdpCollectives.td"
include "dialects/fsdp/FsdpUpdateOps.td"

//===----------------------------------------------------------------------===//
// What capture writes
//===----------------------------------------------------------------------===//

def Fsdp_ReadBatchOp : Fsdp_Op<"read_batch", [Pure, Fsdp_Address]> {
  let summary = "Yields a tensor of this rank's micro-batch";
  let description = [{ Constraints: the key is declared, with this type. }];
  let arguments = (ins StrAttr:$key);
  let results = (outs Compute_Tensor:$result);
  let assemblyFormat = "$key attr-dict `:` type($result)";
  let hasVerifier = 1;
}

def Fsdp_ReadParameterOp : Fsdp_Op<"read_parameter", [Pure, UsesSymbols]> {
  let summary = "Yields a whole parameter, before sharding";
  let description = [{ Constraints: the type is the parameter's or its slab's, or that in bf16 for real numbers. }];
  let arguments = (ins FlatSymbolRefAttr:$parameter);
  let results = (outs Compute_DenseTensor:$result);
  let assemblyFormat = "$parameter attr-dict `:` type($result)";
}

def Fsdp_ReadBufferOp : Fsdp_Op<"read_buffer", [MemoryEffects<[MemRead]>, Fsdp_Address, UsesSymbols]> {
  let summary = "Yields this rank's copy of a buffer";
  let description = [{ Constraints: the type is the buffer's. }];
  let arguments = (ins FlatSymbolRefAttr:$buffer);
  let results = (outs Compute_DenseTensor:$result);
  let assemblyFormat = "$buffer attr-dict `:` type($result)";
}

def Fsdp_WriteBufferOp : Fsdp_Op<"write_buffer", [Local, Overwrites, UsesSymbols]> {
  let summary = "Replaces this rank's copy of a buffer";
  let description = [{ Constraints: the type is the buffer's, and it is no constant. }];
  let arguments = (ins Compute_DenseTensor:$value, FlatSymbolRefAttr:$buffer);
  let assemblyFormat = "$value `to` $buffer attr-dict `:` type($value)";
}

def Fsdp_BackwardOp : Fsdp_Op<"backward"> {
  let summary = "Marks where the forward pass ends and the backward pass begins";
  let description = [{
    In a function that is going to be split, it yields what the caller will pass to
    backward: the gradient of the loss's sum or, in a module call, those of its outputs.

    ```mlir
    %gradient = fsdp.backward : f64[]
    ```
  }];
  let results = (outs Variadic<Compute_Tensor>:$gradients);
  let builders = [OpBuilder<(ins), [{ build($_builder, $_state, ::mlir::TypeRange()); }]>];
  let assemblyFormat = "attr-dict (`:` custom<TensorList>(type($gradients))^)?";
}

def Fsdp_GradientOp : Fsdp_Op<"gradient", [Local, UsesSymbols]> {
  let summary = "States that a tensor is a parameter's gradient for this micro-batch";
  let description = [{
    It moves no data. Once reductions are inserted, the tensor lies at the
    parameter's place in a gradient buffer.

    ```mlir
    fsdp.gradient %dw of @expert if s1 : f32[4, 4]
    ```

    With `if`, the model has used the parameter only where that size is above 0, and the
    tensor is zeros elsewhere. The update leaves out a parameter that no micro-batch of any
    rank has used, as PyTorch does with one whose gradient is None.

    Constraints: the shape is the parameter's or its slab's, and so is the dtype, but at least f32.
  }];
  let arguments = (ins Compute_Tensor:$value, FlatSymbolRefAttr:$parameter, OptionalAttr<Compute_SizeAttr>:$condition);
  let assemblyFormat = "$value `of` $parameter (`if` custom<SizeAttr>($condition)^)? attr-dict `:` type($value)";
}

def Fsdp_OutputOp : Fsdp_Op<"output", [Local]> {
  let summary = "Hands a tensor to the caller of a module";
  let description = [{
    A micro-batch with this op is a *module call*: one forward of a model or of a part of
    it, for a script that owns the loss and the optimizer. Before `fsdp.backward` the op
    names an output, and after it the gradient of an input.

    ```mlir
    fsdp.output "y" %y : f32[s0, 4]
    %dy = fsdp.backward : f32[s0, 4]
    fsdp.output "dx" %dx : f32[s0, 8]
    ```

    `--fsdp-split-backward` turns these into the results of two functions.
  }];
  let arguments = (ins StrAttr:$name, Compute_Tensor:$value);
  let assemblyFormat = "$name $value attr-dict `:` type($value)";
}

def Fsdp_TallyOp : Fsdp_Op<"tally", [Local]> {
  let summary = "Adds a micro-batch's sum and count to the step's totals";
  let arguments = (ins StrAttr:$name, Compute_Number:$sum, Compute_Number:$count);
  let assemblyFormat = "$name `sum` $sum `count` $count attr-dict";
}

def Fsdp_ReadCountsOp : Fsdp_Op<"read_counts", [MemoryEffects<[MemRead]>, Fsdp_Address]> {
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

def Fsdp_WriteCountsOp : Fsdp_Op<"write_counts", [Local, Overwrites]> {
  let summary = "Replaces this rank's counts";
  let description = [{
    Constraints: they are a vector of f64, of one length in a variant, and only
    `count` and `sum_counts` write them.
  }];
  let arguments = (ins Compute_DenseTensor:$value);
  let assemblyFormat = "$value attr-dict `:` type($value)";
  let hasVerifier = 1;
}

def Fsdp_TotalsOp : Fsdp_Op<"totals", [Allocates]> {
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

def Fsdp_EmitOp : Fsdp_Op<"emit", [Local, UsesSymbols]> {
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

def Fsdp_ReturnOp : Fsdp_Op<"return", [HasParent<"FuncOp">]> {
  let summary = "Ends a function with its results";
  let description = [{
    ```mlir
    fsdp.return %sum, %count, %saved named ["loss/sum", "loss/count"] : f64[], f64[], f32[s0, 4]
    ```

    It moves no data. The caller provides the memory of each result, and the call that
    computes it writes there instead of to the arena. The first results have names, under
    which the caller reads them. It only passes the others on to another function.

    Constraints: it is the last op of a function that is not invoked. The names are
    distinct, and their results row-major.
  }];
  let arguments = (ins Variadic<Compute_Tensor>:$values, DefaultValuedAttr<StrArrayAttr, "{}">:$names);
  let assemblyFormat = "$values (`named` $names^)? attr-dict (`:` custom<TensorList>(type($values))^)?";
  let hasVerifier = 1;
}

def Fsdp_AllowUpdatesOp : Fsdp_Op<"allow_updates"> {
  let summary = "Prepares for the later reductions to apply the optimizer's update";
  let description = [{
    A program with this op has the mode `early`, for steps of one micro-batch that
    neither clip nor may be skipped. In that mode, the op sums the loss's count over the
    ranks, with whether any has failed, and the function `early_update` ends the step.
    In the other modes it does nothing.
  }];
  let assemblyFormat = "attr-dict";
}

#endif
