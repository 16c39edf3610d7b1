#ifndef FSDPC_FSDP_INTERFACES_TD
#define FSDPC_FSDP_INTERFACES_TD

include "mlir/IR/OpBase.td"

class Fsdp_Interface<string name, list<Interface> bases = []> : OpInterface<name, bases> {
  let cppNamespace = "::fsdpc::fsdp";
}

def Fsdp_Asynchronous : Fsdp_Interface<"Asynchronous"> {
  let description = [{
    An op that runs on a stream, and whose only result is a pending value. It starts once
    all the compute before it has finished, and it holds its operands until its wait. The
    tensors of its pending value get storage in the arena. On the compute stream, which is
    the default, it blocks.

    An op may come `after` another on its stream. Its wait then stands for both.
  }];
  let methods = [
    InterfaceMethod<"The stream that runs the op.", "::fsdpc::fsdp::Stream", "getStream">,
    InterfaceMethod<"The communicator of a collective, in which all ranks take part. A copy has none.",
      "::fsdpc::fsdp::Communicator", "getCommunicator">,
    InterfaceMethod<"The bytes that the cost model charges: for a collective, those of its whole tensors.",
      "int64_t", "getMovedBytes">,
    InterfaceMethod<"The pending value of the op that this one comes after, or null.",
      "::mlir::Value", "getAfter", (ins), "", [{ return nullptr; }]>,
    InterfaceMethod<"The modes in which the op runs.",
      "::fsdpc::fsdp::Modes", "getModes", (ins), "", [{ return ::fsdpc::fsdp::kAllModes; }]>,
    InterfaceMethod<"The op's name in plans and profiles.",
      "std::string", "getLabel", (ins), "", [{ return ::fsdpc::fsdp::getDefaultLabel($_op); }]>
  ];
}

def Fsdp_TransferInterface : Fsdp_Interface<"Transfer", [Fsdp_Asynchronous]> {
  let description = [{
    An op that fills each of its targets from the source of the same number. On the
    communicator of the reductions, it sums the sources over its axes.
  }];
  let methods = [
    InterfaceMethod<"", "::mlir::OperandRange", "getSources">,
    InterfaceMethod<"", "::mlir::OperandRange", "getTargets">,
    InterfaceMethod<"The mesh's axes along which the ranks take part together, or null for a copy.",
      "::mlir::ArrayAttr", "getAxes", (ins), "", [{ return nullptr; }]>,
    InterfaceMethod<"The modes in which the op adds to its targets, and does not overwrite them.",
      "::fsdpc::fsdp::Modes", "getAddingModes", (ins), "", [{ return ::fsdpc::fsdp::Modes::None; }]>,
    InterfaceMethod<"Whether, in the mode `early`, the op applies the update and writes no target.",
      "bool", "getUpdating", (ins), "", [{ return false; }]>
  ];
}

def Fsdp_Address : Fsdp_Interface<"Address"> {
  let description = [{
    An op that only yields the address of storage that outlives its function. It may be
    moved or repeated at will.
  }];
  let methods = [
    InterfaceMethod<"Which part of the sharded state the storage is, if it is any.",
      "std::optional<::fsdpc::fsdp::Stored>", "getStored", (ins), "", [{ return std::nullopt; }]>
  ];
}

def Fsdp_SegmentBuffer : Fsdp_Interface<"SegmentBuffer"> {
  let description = [{ An op that provides storage in the arena for a whole segment, or for its gradient. }];
  let methods = [
    InterfaceMethod<"", "::mlir::FlatSymbolRefAttr", "getSegmentAttr">,
    InterfaceMethod<"Whether the contents last from one micro-batch of a step to the next.", "bool", "getKept">
  ];
}

def Fsdp_ShardUser : Fsdp_Interface<"ShardUser"> {
  let description = [{ An op that reads the gradient shards of the segments that it names. }];
  let methods = [
    InterfaceMethod<"The segments, or null before sharding.", "::mlir::ArrayAttr", "getSegmentsAttr">
  ];
}

#endif
