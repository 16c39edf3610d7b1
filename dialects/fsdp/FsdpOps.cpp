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
  compute::TensorType stored = declaration.getType();
  if constexpr (std::is_same_v<DeclarationT, ParameterOp>)
    if (!isa<EmitOp>(user) &&
        (isa<ParameterViewOp>(user) || cast<compute::TensorType>(type).getSizes() != stored.getSizes()))
      stored = declaration.getSlabType();
  const compute::TensorType expected = form == Form::Gradient ? getGradientType(stored) : stored;
  const bool mayRound = (form == Form::StoredOrRounded && stored.getElementType().isF32()) ||
                        (form == Form::StoredOrCast && isa<FloatType>(stored.getElementType()));
  const bool isRounded = mayRound && type == stored.withElementType(BFloat16Type::get(user->getContext()));
  if (type != expected && !isRounded)
    return user->emitOpError("has the type ")
           << type << ", but " << (expected != stored ? "the gradient of " : "") << name << " is " << expected;
  return success();
}

/// The segment that `name` refers to, or null after an error.
SegmentOp resolvePadded(Operation *user, FlatSymbolRefAttr name, SymbolTableCollection &symbols) {
  auto segment = resolve<SegmentOp>(user, name, symbols);
  if (!segment || segment.getShards())
    return segment;
  user->emitOpError("uses ") << name << ", which is not padded yet";
  return nullptr;
}

LogicalResult verifySegmentList(Operation *user, ArrayAttr names, SymbolTableCollection &symbols) {
  DenseSet<Attribute> seen;
  for (auto name : names.getAsRange<FlatSymbolRefAttr>()) {
    if (!resolvePadded(user, name, symbols))
      return failure();
    if (!seen.insert(name).second)
      return user->emitOpError("lists ") << name << " twice";
  }
  return success();
}

template <typename OpT> LogicalResult verifyBuffer(OpT buffer, SymbolTableCollection &symbols, Form form) {
  if (!resolvePadded(buffer, buffer.getSegmentAttr(), symbols))
    return failure();
  return verifyTypeOf<SegmentOp>(buffer, buffer.getSegmentAttr(), buffer.getType(), symbols, form);
}

LogicalResult verifyShard(ReadOp read, SymbolTableCollection &symbols) {
  auto segment = resolvePadded(read, read.getTensorAttr(), symbols);
  if (!segment)
    return failure();
  const Slot slot = read.getSlot();
  if (slot != Slot::Weights && slot != Slot::Gradient && (slot != Slot::Rounded || !segment.getRounded()))
    return read.emitOpError("reads what ") << read.getTensorAttr() << " does not store";
  if (const Type shard = getShardType(segment, slot); read.getType() != shard)
    return read.emitOpError("has the type ") << read.getType() << ", but the shard is " << shard;
  return success();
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

FlatSymbolRefAttr getSegmentOf(Value whole) {
  if (auto buffer = whole.getDefiningOp<SegmentBuffer>())
    return buffer.getSegmentAttr();
  auto resident = whole.getDefiningOp<ResidentOp>();
  return resident ? resident.getSegmentAttr() : nullptr;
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

LogicalResult ReturnOp::verify() {
  if ((*this)->getNextNode() != nullptr)
    return emitOpError("must be the last op of its function");
  if (getNames().size() > getValues().size())
    return emitOpError("has ") << getNames().size() << " names for " << getValues().size() << " results";
  for (auto [name, result] : llvm::zip(getNames().getAsRange<StringAttr>(), getValues())) {
    if (name.empty() || llvm::count(getNames(), name) > 1)
      return emitOpError("has the name ") << name << ", which is empty or not unique";
    if (!compute::typeOf(result).isRowMajor())
      return emitOpError("names the result ") << name << ", which is not row-major";
  }
  return success();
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
  if (symbols.lookupNearestSymbolFrom<SegmentOp>(*this, getTensorAttr()))
    return verifyShard(*this, symbols);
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
  const bool isRounded = getSlot() == Slot::Rounded && segment.getRounded();
  if (!isRounded && getSlot() != Slot::Weights)
    return emitOpError("reads what ") << getSegmentAttr() << " does not store whole";
  auto mesh = findDeclaration<MeshOp>((*this)->getParentOfType<ModuleOp>());
  if (!mesh || !mesh.storesWhole())
    return emitOpError("needs a mesh that is resident or has one shard");
  const Type stored =
      isRounded ? segment.getType().withElementType(BFloat16Type::get(getContext())) : segment.getType();
  if (getType() != stored)
    return emitOpError("has the type ") << getType() << ", but " << getSegmentAttr() << " is stored as " << stored;
  return success();
}

LogicalResult ReshardOp::verify() {
  return getGathered().getDefiningOp<WeightBufferOp>() ? success() : emitOpError("takes a weight buffer");
}

LogicalResult WeightBufferOp::verifySymbolUses(SymbolTableCollection &symbols) {
  return verifyBuffer(*this, symbols, Form::StoredOrRounded);
}

LogicalResult GradientBufferOp::verifySymbolUses(SymbolTableCollection &symbols) {
  return verifyBuffer(*this, symbols, Form::Gradient);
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
