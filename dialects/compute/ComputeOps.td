#ifndef FSDPC_COMPUTE_OPS_TD
#define FSDPC_COMPUTE_OPS_TD

include "dialects/compute/ComputeBase.td"
include "mlir/Interfaces/SideEffectInterfaces.td"

class Compute_Op<string mnemonic, list<Trait> traits = []> : Op<Compute_Dialect, mnemonic, traits>;

def Compute_DimOp : Compute_Op<"dim", [HasParent<"::mlir::ModuleOp">]> {
  let summary = "Declares a batch dimension and its bounds";
  let description = [{
    Memory is planned for the upper bound. `because` tells the user of a batch
    below the lower bound why it is refused.

    ```mlir
    compute.dim s0 from 1 to 8
    ```

    Constraints: dimensions are numbered from 0 in order, and 1 <= low <= high.
  }];
  let arguments = (ins I64Attr:$number, I64Attr:$low, I64Attr:$high, OptionalAttr<StrAttr>:$reason);
  let assemblyFormat = "custom<DimName>($number) `from` $low `to` $high (`because` $reason^)? attr-dict";
  let hasVerifier = 1;
}

def Compute_CallOp : Compute_Op<"call", [
    Allocates, Local, AttrSizedOperandSegments, DeclareOpInterfaceMethods<MemoryEffectsOpInterface>]> {
  let summary = "Calls an operator";
  let description = [{
    A call never changes its inputs. If the operator's schema writes an
    argument, the call works on a copy and yields that copy first.

    ```mlir
    %s = compute.call "aten.sum.dim_IntList"(%x, [0], true) : (f32[s0, 4]) -> f32[1, 4]
    %g = compute.call "aten.mm"(%a, %b) into(%slot) : (f32[2, 3], f32[3, 4]) -> f32[2, 4]
    ```

    - `into` names the storage of results, with `_` for the others.
    - `random` identifies an operator that draws random numbers. They are a pure
      function of this key and of the seed, step, rank and micro-batch.
    - `at` gives each result's offset in the arena, and -1 for those in `into`.

    Constraints: the arguments mark one place for each input, and a destination
    has the type of its result. Where the table of operators has a signature, as
    for matmul, attention and the loss, the arguments and results agree with it.
  }];
  let arguments = (ins
    StrAttr:$callee,
    ArrayAttr:$arguments,
    Variadic<Compute_Tensor>:$inputs,
    Variadic<Compute_Tensor>:$destinations,
    OptionalAttr<DenseI64ArrayAttr>:$destinationResults,
    OptionalAttr<I64Attr>:$randomKey,
    OptionalAttr<DenseI64ArrayAttr>:$offsets);
  let results = (outs Variadic<Compute_Tensor>:$outputs);
  let builders = [
    OpBuilder<(ins "::llvm::StringRef":$callee, "::mlir::ValueRange":$inputs, "::mlir::Type":$result)>
  ];
  let hasCustomAssemblyFormat = 1;
  let hasVerifier = 1;
  let extraClassDeclaration = [{
    /// Where a result is written, or null if it has storage of its own.
    ::mlir::Value getDestination(unsigned result);
    void setDestination(unsigned result, ::mlir::Value destination);
  }];
}

def Compute_ViewOp : Compute_Op<"view", [Pure, View]> {
  let summary = "Sees a tensor's storage with other sizes and strides";
  let description = [{
    Every transpose, slice, reshape and broadcast is this op, and costs nothing
    at run time. The offset counts result elements from the source's first.

    ```mlir
    %t = compute.view %w : f32[4, 8] -> f32[8, 4] strides [1, 8]
    %row = compute.view %w offset 8 : f32[4, 8] -> f32[8]
    ```
  }];
  let arguments = (ins Compute_Tensor:$source, OptionalAttr<Compute_SizeAttr>:$offset);
  let results = (outs Compute_Tensor:$result);
  let assemblyFormat = [{
    $source (`offset` custom<Offset>($offset)^)? attr-dict `:` type($source) `->` type($result)
  }];
  let extraClassDeclaration = [{
    ::mlir::AffineExpr getOffsetElements();
  }];
}

#endif
