#ifndef FSDPC_COMPUTE_BASE_TD
#define FSDPC_COMPUTE_BASE_TD

include "mlir/IR/AttrTypeBase.td"
include "mlir/IR/OpBase.td"

def Compute_Dialect : Dialect {
  let name = "compute";
  let cppNamespace = "::fsdpc::compute";
  let summary = "ATen calls on strided tensors whose sizes are bounded";
  let description = [{
    A call lists its arguments in the order of the operator's ATen schema and
    states the layout of its results, so a new operator needs no new code in the
    compiler or the runtime. What passes know about some operators is in one
    table, `dialects/compute/Operators.cpp`.
  }];
  let useDefaultAttributePrinterParser = 1;
  let extraClassDeclaration = [{
    ::mlir::Type parseType(::mlir::DialectAsmParser &parser) const override;
    void printType(::mlir::Type type, ::mlir::DialectAsmPrinter &printer) const override;
    void registerTypesAndAttributes();
  }];
}

class Compute_Trait<string name> : NativeOpTrait<name> {
  let cppNamespace = "::fsdpc::trait";
}
// The op's result lies in the storage of its first operand.
def View : Compute_Trait<"View">;
// The op's results need storage in the arena, unless they have destinations. Its attribute `offsets` places them.
def Allocates : Compute_Trait<"Allocates">;
// The op touches no communicator, and no shard that is not its operand. So collectives may run beside it.
def Local : Compute_Trait<"Local">;
// The op changes memory that earlier ops may have read, so no read may move across it.
def Overwrites : Compute_Trait<"Overwrites">;

def Compute_Tensor : TypeDef<Compute_Dialect, "Tensor"> {
  let mnemonic = "tensor";
  let summary = "strided tensor";
  let description = [{
    Sizes and strides, in elements, are affine expressions over the
    dimensions `s0`, `s1`, ... Row-major strides are left out.

    ```mlir
    f32[s0 * 256, 512]
    f32[512, 1408] strides [1, 512]
    ```
  }];
  let parameters = (ins
    "::mlir::Type":$elementType,
    ArrayRefParameter<"::mlir::AffineExpr">:$sizes,
    ArrayRefParameter<"::mlir::AffineExpr", "empty when row-major">:$customStrides);
  let builders = [
    TypeBuilderWithInferredContext<(ins "::mlir::Type":$elementType, "::llvm::ArrayRef<int64_t>":$shape)>
  ];
  let hasCustomAssemblyFormat = 1;
  let genVerifyDecl = 1;
  let extraClassDeclaration = [{
    ::llvm::SmallVector<::mlir::AffineExpr> getStrides() const;
    bool isRowMajor() const { return getCustomStrides().empty(); }
    /// Whether no size or stride depends on the batch.
    bool isStatic() const;
    /// The type must be static.
    ::llvm::SmallVector<int64_t> getShape() const;
    /// The type must be static.
    int64_t getNumElements() const;
    int64_t getElementBytes() const;
    TensorType withElementType(::mlir::Type type) const {
      return get(getContext(), type, getSizes(), getCustomStrides());
    }
    TensorType asRowMajor() const { return get(getContext(), getElementType(), getSizes(), {}); }
  }];
}

def Compute_DenseTensor : Type<
    And<[Compute_Tensor.predicate,
         CPred<"::llvm::cast<::fsdpc::compute::TensorType>($_self).isStatic()">,
         CPred<"::llvm::cast<::fsdpc::compute::TensorType>($_self).isRowMajor()">]>,
    "row-major tensor of constant shape", "::fsdpc::compute::TensorType">;

def Compute_Number : Type<
    CPred<"$_self == ::fsdpc::compute::getNumberType($_self.getContext())">,
    "f64[]", "::fsdpc::compute::TensorType">,
    BuildableType<"::fsdpc::compute::getNumberType($_builder.getContext())">;

def Compute_SizeAttr : AttrDef<Compute_Dialect, "Size"> {
  let mnemonic = "size";
  let summary = "an integer that may depend on the dimensions";
  let parameters = (ins "::mlir::AffineExpr":$expr);
  let hasCustomAssemblyFormat = 1;
}

def Compute_OperandAttr : AttrDef<Compute_Dialect, "Operand"> {
  let mnemonic = "operand";
  let summary = "marks the place of a call's next tensor among its arguments";
}

#endif
