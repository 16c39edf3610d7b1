#ifndef FSDPC_FSDP_BASE_TD
#define FSDPC_FSDP_BASE_TD

include "dialects/compute/ComputeBase.td"
include "dialects/fsdp/FsdpInterfaces.td"
include "mlir/IR/EnumAttr.td"
include "mlir/IR/SymbolInterfaces.td"
include "mlir/Interfaces/SideEffectInterfaces.td"

def Fsdp_Dialect : Dialect {
  let name = "fsdp";
  let cppNamespace = "::fsdpc::fsdp";
  let summary = "Sharded training state, and the collectives that move it";
  let description = [{
    A program is a module of declarations and functions. Every rank runs the
    same program or, if it has an `fsdp.exchange`, one with the same collectives. A function is straight-line code on the compute stream; a
    collective or a copy may run beside it, from where it stands until its `fsdp.wait`.

    The runtime calls `micro_batch` in one of five modes. A step of several micro-batches
    has a `first`, any number of `middle` ones, and a `last`. A step of one is `only`, or
    `early` if its reductions apply the update. What ends a step runs as `only`. So does a
    separate `backward`, unless it adds to earlier gradients, which it does as `last`.
  }];
  let dependentDialects = ["::fsdpc::compute::ComputeDialect", "::mlir::arith::ArithDialect", "::mlir::math::MathDialect"];
  let useDefaultTypePrinterParser = 1;
}

class Fsdp_Op<string mnemonic, list<Trait> traits = []> : Op<Fsdp_Dialect, mnemonic, traits>;

def Fsdp_Pending : TypeDef<Fsdp_Dialect, "Pending"> {
  let mnemonic = "pending";
  let summary = "collective or copy in flight";
  let description = [{
    Lists the tensors that the collective will yield. Only `fsdp.wait` gives
    access to them.
  }];
  let parameters = (ins ArrayRefParameter<"::mlir::Type">:$types);
  let hasCustomAssemblyFormat = 1;
}

def Fsdp_EmptyPending : Type<
    CPred<"$_self == ::fsdpc::fsdp::PendingType::get($_self.getContext(), {})">,
    "collective or copy in flight that yields nothing", "::fsdpc::fsdp::PendingType">,
    BuildableType<"::fsdpc::fsdp::PendingType::get($_builder.getContext(), {})">;

// The numbers are those of `fsdpc_stream` in the runtime's C interface.
def Fsdp_Stream : I32EnumAttr<"Stream", "the stream that runs a collective", [
    I32EnumAttrCase<"Compute", 0, "compute">,
    I32EnumAttrCase<"Gather", 1, "gather">,
    I32EnumAttrCase<"Reduce", 2, "reduce">]> {
  let cppNamespace = "::fsdpc::fsdp";
}

// The bits are those of `fsdpc_mode` in the runtime's C interface.
def Fsdp_Modes : I32BitEnumAttr<"Modes", "a set of the places that a micro-batch can have in its step", [
    I32BitEnumAttrCaseNone<"None", "none">,
    I32BitEnumAttrCaseBit<"Early", 0, "early">,
    I32BitEnumAttrCaseBit<"Only", 1, "only">,
    I32BitEnumAttrCaseBit<"First", 2, "first">,
    I32BitEnumAttrCaseBit<"Middle", 3, "middle">,
    I32BitEnumAttrCaseBit<"Last", 4, "last">]> {
  let cppNamespace = "::fsdpc::fsdp";
  let separator = ", ";
}

// The numbers are those of `fsdpc_exchange_kind` in the runtime's C interface.
def Fsdp_ExchangeKind : I32EnumAttr<"ExchangeKind", "a collective of the model's own", [
    I32EnumAttrCase<"AllGather", 0, "all_gather">,
    I32EnumAttrCase<"AllToAll", 1, "all_to_all">,
    I32EnumAttrCase<"Broadcast", 2, "broadcast">,
    I32EnumAttrCase<"AllReduce", 3, "all_reduce">,
    I32EnumAttrCase<"Maximum", 4, "maximum">,
    I32EnumAttrCase<"ReduceScatter", 5, "reduce_scatter">]> {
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

// The numbers are those of `schema::Space`.
def Fsdp_Space : I32EnumAttr<"Space", "where a tensor is stored", [
    I32EnumAttrCase<"Device", 0, "device">,
    I32EnumAttrCase<"Host", 1, "host">,
    I32EnumAttrCase<"Disk", 2, "disk">]> {
  let cppNamespace = "::fsdpc::fsdp";
}

def Fsdp_Precision : I32EnumAttr<"Precision", "how a step was traced", [
    I32EnumAttrCase<"Fp32", 0, "fp32">,
    I32EnumAttrCase<"Bf16", 1, "bf16">,
    I32EnumAttrCase<"Bf16Params", 2, "bf16_params">]> {
  let cppNamespace = "::fsdpc::fsdp";
}

defvar UsesSymbols = DeclareOpInterfaceMethods<SymbolUserOpInterface>;
defvar InSpace = DefaultValuedAttr<Fsdp_Space, "::fsdpc::fsdp::Space::Device">;
defvar OnStream = DefaultValuedAttr<Fsdp_Stream, "::fsdpc::fsdp::Stream::Compute">;

// A collective or a copy that writes to targets. `communicator` is an enumerator of `Communicator`.
class Fsdp_Transfer<string mnemonic, string communicator>
    : Fsdp_Op<mnemonic, [Fsdp_TransferInterface, AttrSizedOperandSegments]> {
  dag placement = (ins OptionalAttr<Fsdp_Modes>:$when, Optional<Fsdp_EmptyPending>:$after, OnStream:$stream);
  string whenSyntax = " (`when` custom<Modes>($when)^)? ";
  string streamSyntax = " (`after` `(` $after^ `)`)? (`on` $stream^)? attr-dict ";
  string typesSyntax = "`:` custom<TensorList>(type($sources)) `->` custom<TensorList>(type($targets))";
  code transferDeclarations = "Communicator getCommunicator() { return Communicator::" # communicator # "; }" # [{
    Modes getModes() { return getWhen().value_or(kAllModes); }
    int64_t getMovedBytes() { return countMovedBytes(*this); }
  }];
  code verifierBody = ?;

  let results = (outs Fsdp_EmptyPending:$pending);
  let extraClassDeclaration = transferDeclarations;
  let extraClassDefinition = "::llvm::LogicalResult $cppClass::verify() { " # verifierBody # " }";
  let hasVerifier = 1;
}

// A collective from sources to targets, over some axes of the mesh. `targetSize` is an enumerator of `TargetSize`.
class Fsdp_Collective<string mnemonic, string communicator, string targetSize, dag more = (ins), string moreSyntax = "">
    : Fsdp_Transfer<mnemonic, communicator> {
  defvar sourceEffects = !if(!eq(communicator, "Reductions"), [MemRead, MemWrite], [MemRead]);
  let arguments = !con((ins Arg<Variadic<Compute_DenseTensor>, "", sourceEffects>:$sources,
                            Arg<Variadic<Compute_DenseTensor>, "", [MemWrite]>:$targets,
                            StrArrayAttr:$axes), more, placement);
  let assemblyFormat =
      "$sources `to` $targets `over` custom<Axes>($axes)" # whenSyntax # moreSyntax # streamSyntax # typesSyntax;
  let verifierBody = "return verifyCollective(*this, TargetSize::" # targetSize # ");";
}

#endif
