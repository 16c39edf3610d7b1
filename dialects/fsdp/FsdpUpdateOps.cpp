// Verifiers of the ops that the update's functions consist of.

#include "dialects/fsdp/Fsdp.h"

using namespace mlir;

namespace fsdpc::fsdp {
namespace {

LogicalResult verifyInvocation(InvokeOp invoke, FuncOp callee, const compute::Bounds &calleeBounds,
                               const compute::Bounds &callerBounds) {
  if (!callee.getReturned().empty())
    return invoke.emitOpError("runs a function that has results");
  if (invoke.getTensors().size() != callee.getBody()->getNumArguments())
    return invoke.emitOpError("passes ") << invoke.getTensors().size() << " tensors to a function that takes "
                                         << callee.getBody()->getNumArguments();
  for (auto [operand, argument] : llvm::zip_equal(invoke.getTensors(), callee.getBody()->getArguments())) {
    const compute::TensorType given = compute::typeOf(operand);
    const auto taken = dyn_cast<compute::TensorType>(argument.getType());
    if (!taken || given.getElementType() != taken.getElementType() ||
        callerBounds.getMaxBytes(given) < calleeBounds.getMaxBytes(taken))
      return invoke.emitOpError("passes ") << given << " for " << argument.getType();
  }
  const std::optional<ArrayRef<int64_t>> part = invoke.getPart();
  if (part.has_value() != callee.getMaxPart().has_value() ||
      (part && (part->empty() || !isSplit(part->drop_front()) || (*part)[1] < 1 ||
                std::min((*part)[0], (*part)[1]) > callee.getMaxPartAttr().getInt())))
    return invoke.emitOpError("must pass a split whose parts fit, to a function for parts and to no other");
  if (invoke.getRank() && !invoke.getApplication())
    return invoke.emitOpError("names a rank, but no application");
  return success();
}

template <typename OpT> LogicalResult verifyOwnerCollective(OpT op) {
  auto mesh = findDeclaration<MeshOp>(op->template getParentOfType<ModuleOp>());
  const size_t count = op.getParts().size();
  if (!mesh || op.getWholes().size() != count || op.getApplications().size() != count ||
      op.getRanks().size() != count ||
      (op.getSplits().size() != kFlatSplit * count && op.getSplits().size() != kSlabSplit * count))
    return op.emitOpError("needs a mesh, and a whole, an application, a rank and a split for each part");
  for (size_t entry = 0; entry < count; ++entry) {
    const compute::TensorType part = compute::typeOf(op.getParts()[entry]);
    const compute::TensorType whole = compute::typeOf(op.getWholes()[entry]);
    const int64_t size = op.getSplitOf(entry)[0];
    if (const int64_t rank = op.getRanks()[entry]; rank < 0 || rank >= mesh.getRanks())
      return op.emitOpError("names rank ") << rank << ", but the mesh has " << mesh.getRanks();
    if (part.getElementType() != whole.getElementType() || !isSplit(op.getSplitOf(entry)) ||
        part.getNumElements() < std::min(size > 0 ? size : INT64_MAX, whole.getNumElements()))
      return op.emitOpError("has ") << part << " for parts of " << size << " elements of " << whole;
  }
  return success();
}

} // namespace

LogicalResult verifyInvocations(FuncOp function) {
  if (function.getOps<InvokeOp>().empty())
    return success();
  llvm::StringMap<std::pair<FuncOp, compute::Bounds>> earlier;
  for (auto other : function->getParentOfType<ModuleOp>().getOps<FuncOp>()) {
    if (other == function)
      break;
    if (other.getVariant() == function.getVariant())
      earlier[other.getName()] = {other, other.getBounds()};
  }
  const compute::Bounds bounds = function.getBounds();
  for (auto invoke : function.getOps<InvokeOp>()) {
    const auto found = earlier.find(invoke.getCallee());
    if (found == earlier.end())
      return invoke.emitOpError("refers to ") << invoke.getCalleeAttr() << ", which is no earlier function";
    if (failed(verifyInvocation(invoke, found->second.first, found->second.second, bounds)))
      return failure();
  }
  return success();
}

LogicalResult AppliedSquaresOp::verify() {
  auto function = (*this)->getParentOfType<FuncOp>();
  return function && function.getName() == "early_update" ? success() : emitOpError("must stand in \"early_update\"");
}

LogicalResult ReadGuardOp::verify() {
  if (getType() != compute::TensorType::get(Float64Type::get(getContext()), {2}))
    return emitOpError("must yield f64[2]");
  return success();
}

LogicalResult StoreOp::verify() {
  return isa<BlockArgument>(getTarget()) ? success() : emitOpError("must store to an argument of its function");
}

LogicalResult GatherOp::verify() { return verifyOwnerCollective(*this); }

LogicalResult ScatterOp::verify() { return verifyOwnerCollective(*this); }

} // namespace fsdpc::fsdp
