// Verifiers of the ops that stand directly in a module.

#include "dialects/compute/Bounds.h"
#include "dialects/fsdp/Fsdp.h"

#include "llvm/ADT/StringExtras.h"

using namespace mlir;

namespace fsdpc::fsdp {
namespace {

/// Fails if an earlier op of the same kind has the same identity.
template <typename OpT, typename Identity> LogicalResult verifyUnique(OpT op, Identity identity) {
  for (OpT earlier : op->template getParentOfType<ModuleOp>().template getOps<OpT>()) {
    if (earlier == op)
      break;
    if (identity(earlier) == identity(op))
      return op.emitOpError("is declared twice").attachNote(earlier.getLoc()) << "the first is here";
  }
  return success();
}

LogicalResult verifyBounded(Operation *op, compute::TensorType type, const compute::Bounds &bounds) {
  if (!bounds.getMaxBytes(type))
    return op->emitOpError("has the type ") << type << ", whose size the declared dimensions do not bound";
  return success();
}

LogicalResult verifyInsideSource(compute::ViewOp view, const compute::Bounds &largest) {
  auto offset = largest.getInterval(view.getOffsetElements());
  auto bytes = largest.getMaxBytes(view.getType());
  auto sourceBytes = largest.getMaxBytes(view.getSource().getType());
  if (!offset || !bytes || !sourceBytes)
    return view.emitOpError("has an offset that the declared dimensions do not bound");
  const int64_t start = offset->low * view.getType().getElementBytes();
  if (*bytes != 0 && (start < 0 || start + *bytes > *sourceBytes))
    return view.emitOpError("covers bytes ")
           << start << " to " << start + *bytes << " of a source that has " << *sourceBytes;
  return success();
}

LogicalResult verifySizeArguments(compute::CallOp call, const compute::Bounds &bounds) {
  const WalkResult result = call.getArguments().walk([&](compute::SizeAttr size) {
    return bounds.getInterval(size.getExpr()) ? WalkResult::advance() : WalkResult::interrupt();
  });
  if (result.wasInterrupted())
    return call.emitOpError("has an argument that the declared dimensions do not bound");
  return success();
}

} // namespace

LogicalResult InputOp::verify() {
  if (!getType().isRowMajor() ||
      !llvm::all_of(getType().getSizes(), llvm::IsaPred<AffineConstantExpr, AffineSymbolExpr>))
    return emitOpError("must be row-major, with each size a constant or one dimension");
  if (getIndexLimit() && !getType().getElementType().isInteger(64) && !getType().getElementType().isInteger(32))
    return emitOpError("indexes a table, but holds ") << getType().getElementType();
  if (failed(verifyBounded(*this, getType(), compute::Bounds((*this)->getParentOfType<ModuleOp>()))))
    return failure();
  return verifyUnique(*this, [](InputOp input) { return input.getKey(); });
}

LogicalResult ParameterOp::verify() {
  if (!getFrozen() && !getType().getElementType().isF32())
    return emitOpError("holds ") << getType().getElementType() << ", but only f32 can be trained";
  if (!getFrozen() && !getGroup())
    return emitOpError("is not frozen, but has no optimizer group");
  return verifyBounded(*this, getType(), compute::Bounds());
}

LogicalResult BufferOp::verify() {
  if (failed(verifyBounded(*this, getType(), compute::Bounds())))
    return failure();
  if (!getValueAttr())
    return getConstant() ? emitOpError("is a constant without a value") : success();
  StringRef digits = getValueAttr().getValue();
  const int64_t bytes = getType().getNumElements() * getType().getElementBytes();
  if (!digits.consume_front("0x") || std::cmp_not_equal(digits.size(), 2 * bytes) ||
      !llvm::all_of(digits, llvm::isHexDigit))
    return emitOpError("needs \"0x\" and ") << 2 * bytes << " hexadecimal digits as its value";
  return success();
}

LogicalResult OptimizerOp::verify() {
  for (auto [number, group] : llvm::enumerate(getGroups().getAsRange<DictionaryAttr>()))
    for (const StringRef setting : kGroupSettings)
      if (!group.getAs<FloatAttr>(setting))
        return emitOpError("group ") << number << " lacks the real number '" << setting << "'";
  for (auto parameter : (*this)->getParentOfType<ModuleOp>().getOps<ParameterOp>())
    if (auto group = parameter.getGroup(); group && *group >= getGroups().size())
      return parameter.emitOpError("is in group ") << *group << ", but the optimizer has " << getGroups().size();
  return verifyUnique(*this, [](OptimizerOp) { return 0; });
}

LogicalResult AttachmentOp::verify() {
  return verifyUnique(*this, [](AttachmentOp attachment) { return attachment.getName(); });
}

LogicalResult MeshOp::verify() {
  if (getRanksAttr().getInt() < 1)
    return emitOpError("needs at least one rank");
  if (getShardsAttr().getInt() < 1 || getRanks() % getShards() != 0)
    return emitOpError("cannot split ") << getRanks() << " ranks into replicas of " << getShardsAttr().getInt();
  return verifyUnique(*this, [](MeshOp) { return 0; });
}

LogicalResult SegmentOp::verify() {
  if (getType().getSizes().size() != 1)
    return emitOpError("must be one-dimensional");
  if (getParameters().size() != getParameterOffsets().size())
    return emitOpError("has ") << getParameters().size() << " parameters but " << getParameterOffsets().size()
                               << " offsets";
  if (getByRows() && getParameterOffsets() != ArrayRef<int64_t>{0})
    return emitOpError("is split by rows, so it must hold one parameter, from its start");
  const int64_t elements = getType().getNumElements();
  const int64_t shards = getShardsAttr() ? getShardsAttr().getInt() : 1;
  if (shards < 1)
    return emitOpError("needs at least one shard");
  if (elements % shards != 0)
    return emitOpError("holds ") << elements << " elements; " << shards << " shards need "
                                 << llvm::alignTo(elements, shards);
  return verifyBounded(*this, getType(), compute::Bounds());
}

LogicalResult SegmentOp::verifySymbolUses(SymbolTableCollection &symbols) {
  int64_t end = 0;
  for (auto [name, offset] : llvm::zip(getParameters().getAsRange<FlatSymbolRefAttr>(), getParameterOffsets())) {
    auto parameter = symbols.lookupNearestSymbolFrom<ParameterOp>(*this, name);
    if (!parameter)
      return emitOpError("holds ") << name << ", which is not a parameter";
    if (parameter.getType().getElementType() != getType().getElementType())
      return emitOpError("cannot hold ") << name << ", which is " << parameter.getType().getElementType();
    if (offset < end)
      return emitOpError("puts ") << name << " at " << offset << ", but the elements before " << end << " are taken";
    end = offset + parameter.getType().getNumElements();
    if (end > getType().getNumElements())
      return emitOpError("has ") << getType().getNumElements() << " elements, but " << name << " ends at " << end;
  }
  return success();
}

LogicalResult FuncOp::verify() {
  return verifyUnique(*this, [](FuncOp function) { return function.getName(); });
}

LogicalResult FuncOp::verifyRegions() {
  const compute::Bounds bounds((*this)->getParentOfType<ModuleOp>());
  const compute::Bounds largest = bounds.atLargestBatch();
  for (Operation &op : *getBody()) {
    for (const Type type : op.getResultTypes())
      if (auto tensor = dyn_cast<compute::TensorType>(type); tensor && failed(verifyBounded(&op, tensor, bounds)))
        return failure();
    if (auto view = dyn_cast<compute::ViewOp>(op); view && failed(verifyInsideSource(view, largest)))
      return failure();
    if (auto call = dyn_cast<compute::CallOp>(op); call && failed(verifySizeArguments(call, bounds)))
      return failure();
  }
  return success();
}

} // namespace fsdpc::fsdp
