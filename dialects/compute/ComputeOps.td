#ifndef FSDPC_COMPUTE_OPS_TD
#define FSDPC_COMPUTE_OPS_TD

include "dialects/compute/ComputeBase.td"
include "mlir/Interfaces/SideEffectInterfaces.td"

class Compute_Op<string mnemonic, list<Trait> traits = []> : Op<Compute_Dialect, mnemonic, traits>;

def Compute_DimOp : Compute_Op<"dim", [HasParent<"::mlir::ModuleOp">]> {
  let summary = "Declares a dimension and its bounds";
  let description = [{
    The batch's shapes give a dimension its size, unless it is `computed`. Then the
    call that `binds` it does, from the data. Memory is planned for the upper bound.
    The cost model takes the size after `typically` in its place. `because` tells the user of a batch below the lower bound why it is refused.

    ```mlir
    compute.dim s0 from 1 to 8
    compute.dim s1 from 0 to 64 step 4
    compute.dim s2 from 0 to 8 computed
    ```

    With `step`, a batch's size must be a multiple of that.

    A *derived* dimension follows from the rank and from earlier ones. It is the rank's
    `index` along an axis of the mesh, or the minimum of two sizes. So one program serves
    ranks whose parts of a tensor differ in size.

    ```mlir
    compute.dim s3 from 0 to 3 index "tensor"
    compute.dim s4 from 0 to 13 min(s3 * 4, 13)
    ```

    Constraints: dimensions are numbered from 0 in order, those of the batch first.
    low <= high, and only a computed one may be negative. Both are multiples of the step, which a
    computed one does not have. A dimension has one kind, and a minimum uses only earlier dimensions.
  }];
  let arguments = (ins I64Attr:$number, I64Attr:$low, I64Attr:$high, OptionalAttr<I64Attr>:$step, UnitAttr:$computed,
                       OptionalAttr<StrAttr>:$reason, OptionalAttr<StrAttr>:$axis, OptionalAttr<Compute_SizeAttr>:$one,
                       OptionalAttr<Compute_SizeAttr>:$other, OptionalAttr<I64Attr>:$typical);
  let assemblyFormat = [{
    custom<DimName>($number) `from` $low `to` $high (`step` $step^)? (`computed` $computed^)?
    (`typically` $typical^)? (`because` $reason^)? (`index` $axis^)?
    (`min` `(` custom<SizeAttr>($one)^ `,` custom<SizeAttr>($other) `)`)? attr-dict
  }];
  let extraClassDeclaration = "bool isDerived() { return getAxisAttr() || getOneAttr(); }";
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
    %i = compute.call "aten.nonzero"(%mask) binds [s1] : (i1[s0]) -> i64[s1, 1]
    %m = compute.call "aten.max"(%i) if s1 : (i64[s1, 1]) -> i64[]
    ```

    - `into` names the storage of results, with `_` for the others.
    - `random` identifies an operator that draws random numbers. They are a pure
      function of this key and of the seed, step, rank and micro-batch.
    - `binds` names the computed dimensions that get their sizes here: from the results'
      shapes or, if there is no result, from the integer that the operator returns. The
      host waits for the call.
    - With `if`, the call matters only where that size is above 0. Elsewhere it does not
      fail, and its own results are zeros unless a pass has dropped the condition.
    - `at` gives each result's offset in the arena, and -1 for those in `into`.

    Constraints: the arguments mark one place for each input, and a destination
    has the type of its result. Where the table of operators has a signature, as
    for matmul, attention and the loss, the arguments and results agree with it.
    Each dimension in `binds` is a size of a result, or the only one of a call that has none.
    A function binds a computed dimension once, before any op needs it.
  }];
  let arguments = (ins
    StrAttr:$callee,
    ArrayAttr:$arguments,
    Variadic<Compute_Tensor>:$inputs,
    Variadic<Compute_Tensor>:$destinations,
    OptionalAttr<DenseI64ArrayAttr>:$destinationResults,
    OptionalAttr<I64Attr>:$randomKey,
    OptionalAttr<DenseI64ArrayAttr>:$offsets,
    OptionalAttr<DenseI64ArrayAttr>:$binds,
    OptionalAttr<Compute_SizeAttr>:$condition);
  let results = (outs Variadic<Compute_Tensor>:$outputs);
  let builders = [
    OpBuilder<(ins "::mlir::TypeRange":$results, "::llvm::StringRef":$callee, "::mlir::ArrayAttr":$arguments,
                   "::mlir::ValueRange":$inputs)>,
    OpBuilder<(ins "::llvm::StringRef":$callee, "::mlir::ValueRange":$inputs, "::mlir::Type":$result)>
  ];
  let hasCustomAssemblyFormat = 1;
  let hasVerifier = 1;
  let extraClassDeclaration = [{
    /// Where a result is written, or null if it has storage of its own.
    ::mlir::Value getDestination(unsigned result);
    void setDestination(unsigned result, ::mlir::Value destination);
    /// Whether later calls rely on it in a way that no operand shows: it checks something, or binds a dimension.
    bool isFence() { return getNumResults() == 0 || getBindsAttr(); }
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
    $source (`offset` custom<SizeAttr>($offset)^)? attr-dict `:` type($source) `->` type($result)
  }];
  let extraClassDeclaration = [{
    ::mlir::AffineExpr getOffsetElements();
  }];
}

#endif
