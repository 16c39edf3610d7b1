// Verifiers of the ops that stand in a function. What depends on their order is checked by the
// schedule verifier.

#include "dialects/fsdp/Fsdp.h"

using namespace mlir;

namespace fsdpc::fsdp {
namespace {

/// The declaration that `name` refers to, or null after an error.
template <typename DeclarationT>
DeclarationT resolve(Operation *user, FlatSymbolRefAttr name, SymbolTableCollection &symbols) {
  auto declaration = symbols.lookupNearestSymbolFrom<DeclarationT>(user, name);
  if (!declaration)
    user->emitOpError("refers to ") << name << ", which is no " << DeclarationT::getOperationName();
  return declaration;
}

/// In which form an op holds a declared tensor.
enum class Form : uint8_t {
  Stored,
  /// Also bf16 for f32.
  StoredOrRounded,
  /// Also bf16 for any real numbers.
  StoredOrCast,
  Gradient,
};

template <typename DeclarationT>
LogicalResult verifyTypeOf(Operation *user, FlatSymbolRefAttr name, Type type, SymbolTableCollection &symbols,
                           Form form = Form::Stored) {
  auto declaration = resolve<DeclarationT>(user, name, symbols);
  if (!declaration)
    return failure();
  const compute::TensorType stored = declaration.getType();
  const compute::TensorType expected = form == Form::Gradient ? getGradientType(stored) : stored;
  const bool mayRound = (form == Form::StoredOrRounded && stored.getElementType().isF32()) ||
                        (form == Form::StoredOrCast && isa<FloatType>(stored.getElementType()));
  const bool isRounded = mayRound && type == stored.withElementType(BFloat16Type::get(user->getContext()));
  if (type != expected && !isRounded)
    return user->emitOpError("has the type ")
           << type << ", but " << (expected != stored ? "the gradient of " : "") << name << " is " << expected;
  return success();
}

LogicalResult verifySegmentList(Operation *user, ArrayAttr names, SymbolTableCollection &symbols) {
  DenseSet<Attribute> seen;
  for (auto name : names.getAsRange<FlatSymbolRefAttr>()) {
    auto segment = resolve<SegmentOp>(user, name, symbols);
    if (!segment)
      return failure();
    if (!segment.getShards())
      return user->emitOpError("uses ") << name << ", which is not padded yet";
    if (!seen.insert(name).second)
      return user->emitOpError("lists ") << name << " twice";
  }
  return success();
}

LogicalResult verifyBucket(Operation *user, ArrayAttr names, TypeRange types, SymbolTableCollection &symbols,
                           Form form) {
  if (names.empty() || names.size() != types.size())
    return user->emitOpError("has ") << names.size() << " segments and " << types.size() << " tensors";
  for (auto [name, type] : llvm::zip_equal(names.getAsRange<FlatSymbolRefAttr>(), types))
    if (failed(verifyTypeOf<SegmentOp>(user, name, type, symbols, form)))
      return failure();
  return verifySegmentList(user, names, symbols);
}

template <typename Holds> LogicalResult verifyMesh(Operation *user, StringRef wanted, Holds holds) {
  auto mesh = findDeclaration<MeshOp>(user->getParentOfType<ModuleOp>());
  return mesh && holds(mesh) ? success() : user->emitOpError("needs a mesh ") << wanted;
}

LogicalResult verifyResident(Operation *user) {
  return verifyMesh(user, "that is resident", [](MeshOp mesh) { return mesh.getResident(); });
}

LogicalResult verifyCounts(Operation *user, compute::TensorType type) {
  auto own = user->getParentOfType<FuncOp>();
  auto count = own ? findFunction(own->getParentOfType<ModuleOp>(), "count", own.getVariant()) : FuncOp();
  if (!count || count.getOps<WriteCountsOp>().empty())
    return user->emitOpError("needs a function \"count\" that writes the counts");
  const Type written = (*count.getOps<WriteCountsOp>().begin())->getOperand(0).getType();
  if (type != written)
    return user->emitOpError("has the type ") << type << ", but the counts are " << written;
  return success();
}

} // namespace

AllGatherOp getGatherOf(Value whole) {
  auto wait = whole.getDefiningOp<WaitOp>();
  return wait ? wait.getPending().getDefiningOp<AllGatherOp>() : AllGatherOp();
}

FlatSymbolRefAttr getSegmentOf(Value whole) {
  if (auto buffer = whole.getDefiningOp<GradientBufferOp>())
    return buffer.getSegmentAttr();
  if (auto resident = whole.getDefiningOp<ResidentOp>())
    return resident.getSegmentAttr();
  auto gather = getGatherOf(whole);
  const unsigned index = gather ? cast<OpResult>(whole).getResultNumber() : 0;
  return gather && index < gather.getSegments().size() ? cast<FlatSymbolRefAttr>(gather.getSegments()[index]) : nullptr;
}

LogicalResult ReadBatchOp::verify() {
  for (auto input : (*this)->getParentOfType<ModuleOp>().getOps<InputOp>()) {
    if (input.getKey() != getKey())
      continue;
    if (input.getType() != getType())
      return emitOpError("has the type ") << getType() << ", but the key is " << input.getType();
    return success();
  }
  return emitOpError("reads the undeclared key ") << getKeyAttr();
}

LogicalResult ReadParameterOp::verifySymbolUses(SymbolTableCollection &symbols) {
  return verifyTypeOf<ParameterOp>(*this, getParameterAttr(), getType(), symbols, Form::StoredOrCast);
}

LogicalResult ReadBufferOp::verifySymbolUses(SymbolTableCollection &symbols) {
  return verifyTypeOf<BufferOp>(*this, getBufferAttr(), getType(), symbols);
}

LogicalResult WriteBufferOp::verifySymbolUses(SymbolTableCollection &symbols) {
  if (failed(verifyTypeOf<BufferOp>(*this, getBufferAttr(), getValue().getType(), symbols)))
    return failure();
  if (resolve<BufferOp>(*this, getBufferAttr(), symbols).getConstant())
    return emitOpError("writes the constant ") << getBufferAttr();
  return success();
}

LogicalResult GradientOp::verifySymbolUses(SymbolTableCollection &symbols) {
  return verifyTypeOf<ParameterOp>(*this, getParameterAttr(), getValue().getType().asRowMajor(), symbols,
                                   Form::Gradient);
}

LogicalResult ReadCountsOp::verify() { return verifyCounts(*this, getType()); }

LogicalResult WriteCountsOp::verify() {
  const compute::TensorType type = getValue().getType();
  if (type.getSizes().size() != 1 || !type.isStatic() || !type.getElementType().isF64())
    return emitOpError("writes a vector of f64 only");
  auto function = (*this)->getParentOfType<FuncOp>();
  if (!function || (function.getName() != "count" && function.getName() != "sum_counts"))
    return emitOpError("must stand in \"count\" or \"sum_counts\"");
  return verifyCounts(*this, type);
}

LogicalResult TotalsOp::verify() {
  int64_t tallies = 0;
  for (auto function : (*this)->getParentOfType<ModuleOp>().getOps<FuncOp>())
    if (auto own = (*this)->getParentOfType<FuncOp>(); own && own.getVariant() == function.getVariant())
      tallies += llvm::range_size(function.getOps<TallyOp>());
  if (getType() != compute::TensorType::get(Float64Type::get(getContext()), {2 * tallies}))
    return emitOpError("must yield f64[") << 2 * tallies << "]: a sum and a count for each tally";
  return success();
}

LogicalResult OptimizerStepOp::verifySymbolUses(SymbolTableCollection &symbols) {
  return getSegmentsAttr() ? verifySegmentList(*this, getSegmentsAttr(), symbols) : success();
}

LogicalResult GradientSquaresOp::verifySymbolUses(SymbolTableCollection &symbols) {
  return getSegmentsAttr() ? verifySegmentList(*this, getSegmentsAttr(), symbols) : success();
}

LogicalResult EmitOp::verifySymbolUses(SymbolTableCollection &symbols) {
  if (symbols.lookupNearestSymbolFrom<StateOp>(*this, getTensorAttr()))
    return verifyTypeOf<StateOp>(*this, getTensorAttr(), getValue().getType(), symbols);
  return verifyTypeOf<ParameterOp>(*this, getTensorAttr(), getValue().getType(), symbols);
}

LogicalResult AllGatherOp::verifySymbolUses(SymbolTableCollection &symbols) {
  return verifyBucket(*this, getSegments(), getType().getTypes(), symbols, Form::StoredOrRounded);
}

LogicalResult ReduceScatterOp::verifySymbolUses(SymbolTableCollection &symbols) {
  if (getAcrossReplicas() &&
      failed(verifyMesh(*this, "that has replicas", [](MeshOp mesh) { return mesh.hasReplicas(); })))
    return failure();
  return verifyBucket(*this, getSegments(), getBuffers().getTypes(), symbols, Form::Gradient);
}

LogicalResult AllReduceOp::verify() {
  if (!getValue().getType().isRowMajor() || !getValue().getType().getElementType().isF64())
    return emitOpError("sums row-major f64 tensors only");
  return success();
}

LogicalResult AllGatherResidentOp::verifySymbolUses(SymbolTableCollection &symbols) {
  return success(succeeded(verifyResident(*this)) && succeeded(verifySegmentList(*this, getSegments(), symbols)));
}

LogicalResult StateGatherOp::verifySymbolUses(SymbolTableCollection &symbols) {
  const ArrayRef<Type> types = getType().getTypes();
  if (getStates().size() != types.size())
    return emitOpError("has ") << getStates().size() << " states and " << types.size() << " tensors";
  for (auto [name, type] : llvm::zip_equal(getStates().getAsRange<FlatSymbolRefAttr>(), types))
    if (failed(verifyTypeOf<StateOp>(*this, name, type, symbols)))
      return failure();
  return success();
}

LogicalResult ReadOp::verifySymbolUses(SymbolTableCollection &symbols) {
  compute::TensorType whole;
  if (getSlot() == Slot::State) {
    auto state = resolve<StateOp>(*this, getTensorAttr(), symbols);
    if (!state)
      return failure();
    whole = state.getOnHost() ? nullptr : state.getType();
  } else if (auto parameter = resolve<ParameterOp>(*this, getTensorAttr(), symbols); !parameter) {
    return failure();
  } else if (getSlot() == Slot::Weights || getSlot() == Slot::Gradient) {
    whole = getSlot() == Slot::Weights ? parameter.getType() : getGradientType(parameter.getType());
  } else if (getSlot() == Slot::Rounded) {
    whole = parameter.getType().withElementType(BFloat16Type::get(getContext()));
  }
  if (!whole)
    return emitOpError("reads what is not on the device");
  if (getType().getElementType() != whole.getElementType() || getType().getNumElements() > whole.getNumElements())
    return emitOpError("has the type ") << getType() << ", which is no part of " << whole;
  return success();
}

LogicalResult ResidentOp::verifySymbolUses(SymbolTableCollection &symbols) {
  auto segment = resolve<SegmentOp>(*this, getSegmentAttr(), symbols);
  if (!segment)
    return failure();
  const bool isRounded = segment.getRounded() && getType().getElementType().isBF16();
  const auto storesWhole = [](MeshOp mesh) { return mesh.storesWhole(); };
  if (failed(isRounded ? verifyMesh(*this, "that is resident or has one shard", storesWhole) : verifyResident(*this)))
    return failure();
  return verifyTypeOf<SegmentOp>(*this, getSegmentAttr(), getType(), symbols,
                                 isRounded ? Form::StoredOrRounded : Form::Stored);
}

LogicalResult WaitOp::verify() {
  if (!llvm::equal(getResultTypes(), getPending().getType().getTypes()))
    return emitOpError("must yield the tensors of ") << getPending().getType();
  return success();
}

LogicalResult ReshardOp::verify() {
  return getGatherOf(getGathered()) ? success() : emitOpError("takes the result of an all-gather's wait");
}

LogicalResult GradientBufferOp::verifySymbolUses(SymbolTableCollection &symbols) {
  return verifyTypeOf<SegmentOp>(*this, getSegmentAttr(), getType(), symbols, Form::Gradient);
}

LogicalResult ParameterViewOp::verifySymbolUses(SymbolTableCollection &symbols) {
  const FlatSymbolRefAttr name = getSegmentOf(getSource());
  if (!name)
    return emitOpError("must view a whole segment or a gradient buffer");
  auto segment = resolve<SegmentOp>(*this, name, symbols);
  if (!segment)
    return failure();
  if (!llvm::is_contained(segment.getParameters(), getParameterAttr()))
    return emitOpError("views ") << name << ", which does not hold " << getParameterAttr();
  if (getType().getElementType() != getSource().getType().getElementType())
    return emitOpError("must have the dtype of its source");
  return verifyTypeOf<ParameterOp>(*this, getParameterAttr(),
                                   getType().withElementType(segment.getType().getElementType()), symbols);
}

} // namespace fsdpc::fsdp
