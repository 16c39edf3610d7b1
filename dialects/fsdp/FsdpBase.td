#ifndef FSDPC_FSDP_BASE_TD
#define FSDPC_FSDP_BASE_TD

include "dialects/compute/ComputeBase.td"
include "mlir/IR/EnumAttr.td"
include "mlir/IR/SymbolInterfaces.td"
include "mlir/Interfaces/SideEffectInterfaces.td"

def Fsdp_Dialect : Dialect {
  let name = "fsdp";
  let cppNamespace = "::fsdpc::fsdp";
  let summary = "Sharded training state, and the collectives that move it";
  let description = [{
    A program is a module of declarations and functions. Every rank runs the
    same program. A function is straight-line code on the compute stream; a
    collective may run beside it, from where it stands until its `fsdp.wait`.
  }];
  let dependentDialects = ["::fsdpc::compute::ComputeDialect", "::mlir::arith::ArithDialect", "::mlir::math::MathDialect"];
  let useDefaultTypePrinterParser = 1;
}

class Fsdp_Op<string mnemonic, list<Trait> traits = []> : Op<Fsdp_Dialect, mnemonic, traits>;

def Fsdp_Pending : TypeDef<Fsdp_Dialect, "Pending"> {
  let mnemonic = "pending";
  let summary = "collective in flight";
  let description = [{
    Lists the tensors that the collective will yield. Only `fsdp.wait` gives
    access to them.
  }];
  let parameters = (ins ArrayRefParameter<"::mlir::Type">:$types);
  let hasCustomAssemblyFormat = 1;
}

def Fsdp_EmptyPending : Type<
    CPred<"$_self == ::fsdpc::fsdp::PendingType::get($_self.getContext(), {})">,
    "collective in flight that yields nothing", "::fsdpc::fsdp::PendingType">,
    BuildableType<"::fsdpc::fsdp::PendingType::get($_builder.getContext(), {})">;

// The numbers are those of `fsdpc_stream` in the runtime's C interface.
def Fsdp_Stream : I32EnumAttr<"Stream", "the stream that runs a collective", [
    I32EnumAttrCase<"Compute", 0, "compute">,
    I32EnumAttrCase<"Gather", 1, "gather">,
    I32EnumAttrCase<"Reduce", 2, "reduce">]> {
  let cppNamespace = "::fsdpc::fsdp";
}

def Fsdp_TokenRole : I32EnumAttr<"TokenRole", "how a token file fills a batch key", [
    I32EnumAttrCase<"Tokens", 0, "tokens">,
    I32EnumAttrCase<"NextTokens", 1, "next_tokens">,
    I32EnumAttrCase<"Ones", 2, "ones">]> {
  let cppNamespace = "::fsdpc::fsdp";
}

def Fsdp_Slot : I32EnumAttr<"Slot", "what an update reads or writes", [
    I32EnumAttrCase<"Weights", 0, "weights">,
    I32EnumAttrCase<"Gradient", 1, "gradient">,
    I32EnumAttrCase<"Rounded", 2, "rounded">,
    I32EnumAttrCase<"State", 3, "state">,
    I32EnumAttrCase<"Presence", 4, "presence">,
    I32EnumAttrCase<"Setting", 5, "setting">]> {
  let cppNamespace = "::fsdpc::fsdp";
}

def Fsdp_Precision : I32EnumAttr<"Precision", "how a step was traced", [
    I32EnumAttrCase<"Fp32", 0, "fp32">,
    I32EnumAttrCase<"Bf16", 1, "bf16">,
    I32EnumAttrCase<"Bf16Params", 2, "bf16_params">]> {
  let cppNamespace = "::fsdpc::fsdp";
}

def Fsdp_Collective : OpInterface<"Collective"> {
  let cppNamespace = "::fsdpc::fsdp";
  let description = [{
    An op in which all ranks take part. It starts once all the compute before it
    has finished, and it owns its operands and outputs until its wait. On the
    compute stream, which is the default, it blocks.
  }];
  let methods = [
    InterfaceMethod<"", "::fsdpc::fsdp::Stream", "getStream">,
    InterfaceMethod<"", "void", "setStream", (ins "::fsdpc::fsdp::Stream":$stream)>
  ];
}

defvar UsesSymbols = DeclareOpInterfaceMethods<SymbolUserOpInterface>;
defvar OnStream = DefaultValuedAttr<Fsdp_Stream, "::fsdpc::fsdp::Stream::Compute">;

#endif
