// Checks of what runs beside an asynchronous op.

#include "passes/analysis/Aliases.h"
#include "passes/verify/Checks.h"

using namespace mlir;

namespace fsdpc {
namespace {

bool isCollective(Operation *op) {
  auto asynchronous = dyn_cast<fsdp::Asynchronous>(op);
  return asynchronous && asynchronous.getCommunicator() != fsdp::Communicator::None;
}

/// Whether the ranks of a collective know each other's sizes, whatever their batches and their data are.
bool areSizesAgreed(Operation *op, const compute::Bounds &bounds) {
  // A dispatch goes by counts that the ranks have exchanged.
  if (isa<fsdp::DispatchOp>(op))
    return true;
  auto shuffle = dyn_cast<fsdp::ShuffleOp>(op);
  if (!shuffle)
    return llvm::all_of(op->getOperandTypes(), [](Type type) {
      auto tensor = dyn_cast<compute::TensorType>(type);
      return !tensor || tensor.isStatic();
    });
  // The ranks of a pool have one batch, but one that has failed computes no sizes.
  return llvm::all_of(shuffle.getWholeSizes(), [&](AffineExpr size) {
    return shuffle.getAxis() == fsdp::kExpertAxis ? isa<AffineConstantExpr>(size) : !bounds.isComputed(size);
  });
}

/// Memory that an op touches: one slot of a segment, or else the storage of a value.
struct Access {
  std::optional<fsdp::Stored> stored;
  Value storage;
  bool isWrite = false;

  bool conflictsWith(const Access &other) const {
    return (isWrite || other.isWrite) && (stored ? stored == other.stored : storage == other.storage);
  }
};

SmallVector<Access> findAccesses(Operation *op, const Layout &layout) {
  SmallVector<Access> accesses;
  for (OpOperand &use : op->getOpOperands()) {
    if (!isa<compute::TensorType>(use.get().getType()))
      continue;
    std::optional<fsdp::Stored> stored = findStored(use.get());
    if (const fsdp::SegmentOp segment = stored ? layout.lookup(stored->tensor).segment : nullptr)
      stored->tensor = FlatSymbolRefAttr::get(segment);
    accesses.push_back({stored, getStorage(use.get()), mayWrite(use)});
  }
  if (auto user = dyn_cast<fsdp::ShardUser>(op); user && user.getSegmentsAttr()) {
    for (auto segment : user.getSegmentsAttr().getAsRange<FlatSymbolRefAttr>()) {
      accesses.push_back({fsdp::Stored{fsdp::Slot::Gradient, segment}, nullptr, false});
      if (op->hasTrait<trait::Overwrites>())
        for (const fsdp::Slot slot : {fsdp::Slot::Weights, fsdp::Slot::Rounded})
          accesses.push_back({fsdp::Stored{slot, segment}, nullptr, true});
    }
  }
  return accesses;
}

struct InFlight {
  fsdp::Asynchronous op;
  fsdp::WaitOp wait;
  SmallVector<Access> accesses;
};

LogicalResult verifyBeside(Operation *op, ArrayRef<Access> accesses, InFlight &inFlight) {
  if (auto other = dyn_cast<fsdp::Asynchronous>(op)) {
    // The ops that share a wait come one after another.
    if (getWait(op) == inFlight.wait)
      return success();
    if (isCollective(op) && other.getCommunicator() == inFlight.op.getCommunicator() &&
        other.getStream() != inFlight.op.getStream())
      return withNote(op->emitOpError("races a collective on another stream for their communicator, so their order "
                                      "could differ between ranks"),
                      inFlight.op, "this one is still in flight");
  }
  for (const Access &access : accesses) {
    if (llvm::none_of(inFlight.accesses, [&](const Access &held) { return access.conflictsWith(held); }))
      continue;
    InFlightDiagnostic error = op->emitOpError("touches ");
    if (access.stored)
      error << "the stored " << fsdp::stringifySlot(access.stored->slot) << " of " << access.stored->tensor;
    else
      error << "a buffer";
    error << " before the wait for '" << inFlight.op->getName() << "'";
    return withNote(std::move(error), inFlight.op, "that starts here");
  }
  return success();
}

} // namespace

// Ranks differ only in their data. So they issue the same collectives, unless data decides whether one runs or how
// large it is.
LogicalResult verifyUniform(fsdp::FuncOp function) {
  const compute::Bounds bounds = function.getBounds();
  const WalkResult result = function.getBody()->walk([&](Operation *op) -> WalkResult {
    if (isa<fsdp::Asynchronous, fsdp::WaitOp>(op) && op->getParentOp() != function)
      return withNote(op->emitOpError("is under control flow, so the order of collectives could differ between ranks"),
                      op->getParentOp(), "ranks may take different paths here");
    if (isCollective(op) && !areSizesAgreed(op, bounds))
      return LogicalResult(op->emitOpError("has a size that depends on the batch, so it could differ between ranks"));
    if (isa<fsdp::Asynchronous>(op) && !getWait(op))
      return LogicalResult(op->emitOpError("must be waited for exactly once"));
    return WalkResult::advance();
  });
  return failure(result.wasInterrupted());
}

LogicalResult verifyWaits(fsdp::FuncOp function, const Layout &layout) {
  std::vector<InFlight> inFlight;
  for (Operation &op : *function.getBody()) {
    llvm::erase_if(inFlight, [&](const InFlight &each) { return each.wait == &op; });
    auto asynchronous = dyn_cast<fsdp::Asynchronous>(op);
    if (isView(&op) || (inFlight.empty() && !asynchronous))
      continue;
    SmallVector<Access> accesses = findAccesses(&op, layout);
    for (InFlight &each : inFlight)
      if (failed(verifyBeside(&op, accesses, each)))
        return failure();
    if (asynchronous)
      inFlight.push_back({asynchronous, getWait(&op), std::move(accesses)});
  }
  return success();
}

LogicalResult verifyReshards(fsdp::FuncOp function) {
  for (auto buffer : function.getOps<fsdp::WeightBufferOp>()) {
    const SmallVector<OpOperand *> uses = getConsumers(buffer);
    const auto *reshard = llvm::find_if(uses, [](OpOperand *use) { return isa<fsdp::ReshardOp>(use->getOwner()); });
    if (reshard == uses.end())
      return buffer.emitOpError("holds ") << buffer.getSegmentAttr() << ", which is never resharded";
    if (std::next(reshard) != uses.end())
      return withNote((*std::next(reshard))->getOwner()->emitOpError("uses ")
                          << buffer.getSegmentAttr() << " after its reshard",
                      (*reshard)->getOwner(), "resharded here");
  }
  return success();
}

} // namespace fsdpc
