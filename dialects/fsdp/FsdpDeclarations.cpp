// Verifiers of the ops that stand directly in a module.

#include "dialects/fsdp/Fsdp.h"
#include "schema/Quantized.h"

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

LogicalResult verifySizeArguments(Operation *op, const compute::Bounds &bounds) {
  const WalkResult result = op->getAttrDictionary().walk([&](compute::SizeAttr size) {
    return bounds.getInterval(size.getExpr()) ? WalkResult::advance() : WalkResult::interrupt();
  });
  if (result.wasInterrupted())
    return op->emitOpError("has an argument that the declared dimensions do not bound");
  return success();
}

/// A function with arguments, such as a separate backward, has the sizes that its caller has computed.
LogicalResult verifyComputedSizes(Block &body, const compute::Bounds &bounds) {
  DenseMap<int64_t, Operation *> binders;
  for (auto call : body.getOps<compute::CallOp>()) {
    for (const int64_t dim : call.getBinds().value_or(ArrayRef<int64_t>())) {
      if (!bounds.isComputed(dim))
        return call.emitOpError("binds s") << dim << ", which is no computed dimension";
      if (!binders.try_emplace(dim, call).second)
        return (call.emitOpError("binds s") << dim << " again").attachNote(binders[dim]->getLoc()) << "first here";
    }
  }
  for (Operation &op : body) {
    // A view is only an address, which is computed where it is used.
    for (const unsigned dim : op.hasTrait<trait::View>() ? SmallVector<unsigned>() : bounds.findComputedIn(&op)) {
      Operation *binder = binders.lookup(dim);
      if (binder != nullptr ? !binder->isBeforeInBlock(&op) : body.getNumArguments() == 0)
        return op.emitOpError("needs s") << dim << ", which no earlier call binds";
    }
  }
  return success();
}

bool isSetting(Attribute value) {
  if (auto real = dyn_cast<FloatAttr>(value))
    return real.getType().isF64() && !real.getValue().isNaN();
  auto integer = dyn_cast<IntegerAttr>(value);
  return isa<BoolAttr, StringAttr>(value) || (integer && integer.getType().isSignlessInteger(64));
}

LogicalResult verifyMembers(ModuleOp module) {
  const SmallVector<Group> groups = getGroups(module);
  for (auto parameter : module.getOps<ParameterOp>()) {
    const std::optional<uint64_t> group = parameter.getGroup();
    if (group && *group >= groups.size())
      return parameter.emitOpError("is in group ") << *group << ", but the optimizer has " << groups.size();
  }
  return success();
}

} // namespace

compute::TensorType getGradientType(compute::TensorType weights) {
  const bool isNarrow = isa<Float16Type, BFloat16Type>(weights.getElementType());
  return isNarrow ? weights.withElementType(Float32Type::get(weights.getContext())) : weights;
}

compute::TensorType getShardType(SegmentOp segment, Slot slot) {
  const compute::TensorType whole = slot == Slot::Gradient ? getGradientType(segment.getType()) : segment.getType();
  const Type dtype = slot == Slot::Rounded ? BFloat16Type::get(segment.getContext()) : whole.getElementType();
  return compute::TensorType::get(dtype, {whole.getNumElements() / segment.getShardsAttr().getInt()});
}

SmallVector<Group> getGroups(ModuleOp module) {
  SmallVector<Group> groups;
  for (auto optimizer : module.getOps<OptimizerOp>())
    for (auto settings : optimizer.getGroups().getAsRange<DictionaryAttr>())
      groups.push_back({optimizer.getAlgorithm(), settings});
  return groups;
}

SmallVector<FuncOp> findEntryFunctions(ModuleOp module) {
  DenseSet<StringAttr> invoked;
  SmallVector<FuncOp> functions = llvm::to_vector(module.getOps<FuncOp>());
  for (auto function : functions)
    for (auto invoke : function.getOps<InvokeOp>())
      invoked.insert(invoke.getCalleeAttr());
  llvm::erase_if(functions, [&](FuncOp function) { return invoked.contains(function.getNameAttr()); });
  return functions;
}

FuncOp findFunction(ModuleOp module, StringRef name, std::pair<Precision, bool> variant) {
  for (auto function : module.getOps<FuncOp>())
    if (function.getName() == name && function.getVariant() == variant)
      return function;
  return nullptr;
}

constexpr std::array kPrecisions = {Precision::Fp32, Precision::Bf16, Precision::Bf16Params};

Precision getDefaultPrecision(ModuleOp module) {
  for (const Precision precision : kPrecisions)
    for (const StringRef name : {StringRef("micro_batch"), StringRef(kForward), StringRef(kCallForward)})
      if (findFunction(module, name, {precision, false}) || findFunction(module, name, {precision, true}))
        return precision;
  return Precision::Fp32;
}

StringRef nameOf(Precision precision) {
  return precision == Precision::Bf16Params ? "bf16-params" : stringifyPrecision(precision);
}

std::optional<Precision> choosePrecision(ModuleOp module, StringRef name) {
  for (const Precision precision : kPrecisions)
    if (nameOf(precision) == name)
      return precision;
  return name.empty() ? std::optional(getDefaultPrecision(module)) : std::nullopt;
}

bool ParameterOp::isRoundedIn(Precision precision) {
  // Under autocast, vectors and scalars such as a norm's gain stay exact: rounding would undo their small steps.
  const bool isAutocast = getType().getSizes().size() > 1 && !getExact();
  return getType().getElementType().isF32() &&
         (precision == Precision::Bf16Params || (precision == Precision::Bf16 && isAutocast));
}

compute::TensorType ParameterOp::getSlabType() {
  SmallVector<int64_t> shape = getType().getShape();
  if (getSlabsAttr() && !shape.empty())
    shape[0] = llvm::divideCeilSigned(shape[0], getSlabsAttr().getInt());
  return compute::TensorType::get(getType().getElementType(), shape);
}

LogicalResult InputOp::verify() {
  if (!getType().isRowMajor() ||
      !llvm::all_of(getType().getSizes(), llvm::IsaPred<AffineConstantExpr, AffineSymbolExpr>))
    return emitOpError("must be row-major, with each size a constant or one dimension");
  if (getIndexLimit() && !getType().getElementType().isInteger(64) && !getType().getElementType().isInteger(32))
    return emitOpError("indexes a table, but holds ") << getType().getElementType();
  const compute::Bounds bounds((*this)->getParentOfType<ModuleOp>());
  if (failed(verifyBounded(*this, getType(), bounds)))
    return failure();
  for (const AffineExpr size : getType().getSizes())
    if (auto dim = dyn_cast<AffineSymbolExpr>(size);
        dim && (bounds.isComputed(dim.getPosition()) || bounds.isDerived(dim)))
      return emitOpError("has the size s") << dim.getPosition() << ", which is computed";
  return verifyUnique(*this, [](InputOp input) { return input.getKey(); });
}

LogicalResult ParameterOp::verify() {
  if (getSlabs() || getSlabAxis()) {
    auto mesh = findDeclaration<MeshOp>((*this)->getParentOfType<ModuleOp>());
    if (!mesh || mesh.getResident() || !getSlabs() || getType().getSizes().empty() || getQuantized() ||
        (getSlabAxis() != kTensorAxis && getSlabAxis() != kExpertAxis) ||
        mesh.getSize(*getSlabAxis()) != getSlabsAttr().getInt())
      return emitOpError("needs a dimension to cut, and a slab for each rank along the axis tensor or expert of a mesh "
                         "that is not resident");
  }
  if (const std::optional<StringRef> format = getQuantized()) {
    const compute::TensorType values = getDequantizedType().value_or(getType());
    if (!llvm::is_contained(schema::kQuantizedFormats, std::string_view(*format)) || values.getSizes().empty() ||
        failed(verifyBounded(*this, values, compute::Bounds())) || values.getNumElements() == 0 ||
        !isa<FloatType>(values.getElementType()))
      return emitOpError("must stand for a tensor of real numbers, in one of the formats ")
             << llvm::join(schema::kQuantizedFormats, ", ");
    const int64_t bytes = schema::QuantizedLayout(*format, values.getShape()).bytes;
    if (!getType().getElementType().isUnsignedInteger(8) || getType().getShape() != SmallVector<int64_t>{bytes})
      return emitOpError("is quantised, so its type must be ui8[") << bytes << "]";
  }
  if (!getFrozen() && !isa<FloatType>(getType().getElementType()))
    return emitOpError("holds ") << getType().getElementType() << ", but only real numbers can be trained";
  if (getFrozenModel() && getGroup())
    return emitOpError("belongs to a frozen model, but has an optimizer group");
  if (!getFrozen() && !getGroup() && findDeclaration<OptimizerOp>((*this)->getParentOfType<ModuleOp>()))
    return emitOpError("is not frozen, but has no optimizer group");
  if (failed(verifyBounded(*this, getType(), compute::Bounds())))
    return failure();
  if (const IntegerAttr block = getAlignedAttr();
      block && (getType().getNumElements() % block.getInt() != 0 || !llvm::isPowerOf2_64(block.getInt())))
    return emitOpError("has blocks of ") << block.getInt() << ", which is no power of two that divides its "
                                         << getType().getNumElements() << " elements";
  return success();
}

LogicalResult IndivisibleOp::verify() {
  auto mesh = findDeclaration<MeshOp>((*this)->getParentOfType<ModuleOp>());
  if (mesh && mesh.getRanks() > 1)
    return mlir::emitError(getLoc()) << "the batch cannot be divided among " << mesh.getRanks()
                                     << " ranks: " << getReason();
  return success();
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

LogicalResult SourceOp::verifySymbolUses(SymbolTableCollection &symbols) {
  Operation *tensor = symbols.lookupNearestSymbolFrom(*this, getTensorAttr());
  if (!isa_and_present<ParameterOp, BufferOp>(tensor))
    return emitOpError("refers to ") << getTensorAttr() << ", which is no parameter or buffer";
  const auto declared =
      tensor->getAttrOfType<TypeAttr>(tensor->hasAttr("dequantizedType") ? "dequantizedType" : "type");
  const auto type = cast<compute::TensorType>(declared.getValue());
  const ArrayRef<int64_t> starts = getStarts();
  if (starts.empty() || starts.size() != getKeys().size() || starts.front() != 0 || !llvm::is_sorted(starts) ||
      starts.back() > type.getNumElements())
    return emitOpError("needs an offset for each key, rising from 0 to at most ") << type.getNumElements();
  return success();
}

LogicalResult OptimizerOp::verify() {
  for (auto [number, group] : llvm::enumerate(getGroups().getAsRange<DictionaryAttr>()))
    for (const NamedAttribute setting : group)
      if (!isSetting(setting.getValue()))
        return emitOpError("group ") << number << " has " << setting.getValue() << " for " << setting.getName()
                                     << ", which is no number, truth value or string";
  // The last optimizer checks for all, since the others are known to be sound by then.
  auto module = (*this)->getParentOfType<ModuleOp>();
  return *this == llvm::to_vector(module.getOps<OptimizerOp>()).back() ? verifyMembers(module) : success();
}

LogicalResult GuardOp::verify() {
  if (const FloatAttr norm = getMaxGradNormAttr();
      norm && (!norm.getValue().isFinite() || norm.getValueAsDouble() <= 0))
    return emitOpError("needs a norm that is finite and above 0");
  return verifyUnique(*this, [](GuardOp) { return 0; });
}

LogicalResult BudgetOp::verify() {
  for (const IntegerAttr bytes : {getBytesAttr(), getFixedBytesAttr(), getWorkspaceBytesAttr(), getSmallestBytesAttr()})
    if (bytes.getInt() < 0)
      return emitOpError("has the negative size ") << bytes.getInt();
  return verifyUnique(*this, [](BudgetOp) { return 0; });
}

LogicalResult AttachmentOp::verify() {
  return verifyUnique(*this, [](AttachmentOp attachment) { return attachment.getName(); });
}

std::optional<schema::Axis> axisNamed(StringRef name) {
  const auto *found = llvm::find(schema::kAxisNames, name);
  return found == schema::kAxisNames.end() ? std::nullopt
                                           : std::optional(schema::kAxes[found - schema::kAxisNames.begin()]);
}

int64_t MeshOp::getSize(StringRef axis) {
  for (auto [name, size] : llvm::zip(getAxes().getAsValueRange<StringAttr>(), getSizes()))
    if (name == axis)
      return std::max<int64_t>(size, 1);
  return 1;
}

ArrayAttr MeshOp::getStateAxes(StringAttr slabAxis) {
  return ArrayAttr::get(getContext(), llvm::filter_to_vector(getAxes().getValue().drop_front(),
                                                             [&](Attribute axis) { return axis != slabAxis; }));
}

std::optional<ProcessGroup> MeshOp::getGroup(ArrayAttr axes) {
  ArrayRef<Attribute> wanted = axes.getValue();
  if (wanted.empty() || getSizes().size() != getAxes().size())
    return std::nullopt;
  ProcessGroup group;
  for (auto [name, size] : llvm::zip_equal(getAxes().getAsRange<StringAttr>(), getSizes())) {
    // The limits only keep the arithmetic defined for a mesh that does not verify.
    const auto widen = [&](int64_t &ranks) {
      ranks = std::min(ranks * std::clamp<int64_t>(size, 1, kMaxRanks + 1), kMaxRanks + 1);
    };
    if (wanted.empty()) {
      widen(group.stride);
    } else if (wanted.front() == name) {
      wanted = wanted.drop_front();
      widen(group.size);
      group.axes |= schema::bitOf(axisNamed(name).value_or(schema::Axis::Replica));
    } else if (group.axes != 0 && name != kExpertAxis) {
      return std::nullopt;
    }
  }
  return wanted.empty() ? std::optional(group) : std::nullopt;
}

ProcessGroup MeshOp::getGroupAlong(StringRef axis) {
  return getGroup(Builder(getContext()).getStrArrayAttr({axis})).value_or(ProcessGroup());
}

LogicalResult MeshOp::verify() {
  const auto axes = llvm::map_to_vector(getAxes().getAsValueRange<StringAttr>(), axisNamed);
  if (axes.size() < 2 || axes[0] != schema::Axis::Replica || axes[1] != schema::Axis::Shard ||
      getSizes().size() != axes.size() || std::ranges::adjacent_find(axes, std::greater_equal()) != axes.end())
    return emitOpError("must have the axes ")
           << kReplicaAxis << " and " << kShardAxis << ", in this order, and then any of expert, context and tensor";
  if (*llvm::min_element(getSizes()) < 1 || getRanks() > kMaxRanks)
    return emitOpError("needs at least one rank along each axis, and at most ") << kMaxRanks << " in all";
  return verifyUnique(*this, [](MeshOp) { return 0; });
}

Space SegmentOp::getSpaceOf(Slot slot) {
  if (slot == Slot::Weights || slot == Slot::Gradient)
    return slot == Slot::Weights ? getWeightsIn() : getGradientIn();
  return slot == Slot::State ? getStateIn() : Space::Device;
}

LogicalResult SegmentOp::verify() {
  if (getRounded() && getWeightsIn() != Space::Device)
    return emitOpError("keeps a rounded copy, so its weights must be on the device");
  if (getUpdatesOnHost() && llvm::is_contained({getWeightsIn(), getGradientIn(), getStateIn()}, Space::Device))
    return emitOpError("is updated on the host, so none of its state may be on the device");
  if (getType().getSizes().size() != 1)
    return emitOpError("must be one-dimensional");
  if (getParameters().size() != getParameterOffsets().size())
    return emitOpError("has ") << getParameters().size() << " parameters but " << getParameterOffsets().size()
                               << " offsets";
  if (getByRows() && getParameterOffsets() != ArrayRef<int64_t>{0})
    return emitOpError("is split by rows, so it must hold one parameter, from its start");
  if (getRounded() && !getType().getElementType().isF32())
    return emitOpError("keeps a rounded copy, so it must be f32");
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
    if (parameter.getSlabAxis() != getSlabAxis())
      return emitOpError("cannot hold ") << name << ", which has other slabs";
    if (offset < end)
      return emitOpError("puts ") << name << " at " << offset << ", but the elements before " << end << " are taken";
    end = offset + parameter.getSlabType().getNumElements();
    if (end > getType().getNumElements())
      return emitOpError("has ") << getType().getNumElements() << " elements, but " << name << " ends at " << end;
  }
  return success();
}

LogicalResult FuncOp::verify() {
  return verifyUnique(*this, [](FuncOp function) { return std::pair(function.getName(), function.getVariant()); });
}

compute::Bounds FuncOp::getBounds() {
  constexpr int64_t kMaxElements = int64_t{1} << 40;
  compute::Bounds bounds((*this)->getParentOfType<ModuleOp>());
  if (const IntegerAttr size = getMaxPartAttr()) {
    bounds.addDim({0, kMaxElements});
    bounds.addDim({1, size.getInt()});
  }
  return bounds;
}

ValueRange FuncOp::getReturned() {
  return !getBody()->empty() && isa<ReturnOp>(getBody()->back()) ? getBody()->back().getOperands() : ValueRange();
}

LogicalResult FuncOp::verifyRegions() {
  const compute::Bounds bounds = getBounds();
  for (const Type type : getBody()->getArgumentTypes()) {
    if (!isa<compute::TensorType>(type))
      return emitOpError("takes tensors only");
    if (failed(verifyBounded(*this, cast<compute::TensorType>(type), bounds)))
      return failure();
  }
  return success(succeeded(verifyInsideBounds(*getBody(), bounds)) &&
                 succeeded(verifyComputedSizes(*getBody(), bounds)) && succeeded(verifyInvocations(*this)));
}

LogicalResult verifyInsideBounds(Block &body, const compute::Bounds &bounds) {
  const compute::Bounds largest = bounds.atLargestBatch();
  for (Operation &op : body) {
    for (const Type type : op.getResultTypes())
      if (auto tensor = dyn_cast<compute::TensorType>(type); tensor && failed(verifyBounded(&op, tensor, bounds)))
        return failure();
    // Computed dimensions need not be largest together. Capture checks their relations at run time.
    // Nor are the start and the size of a rank's part.
    if (auto view = dyn_cast<compute::ViewOp>(op); view && bounds.findComputedIn(view).empty() &&
                                                   !bounds.isDerived(view.getOffsetElements()) &&
                                                   failed(verifyInsideSource(view, largest)))
      return failure();
    if (isa<compute::CallOp, compute::ViewOp, GradientOp>(op) && failed(verifySizeArguments(&op, bounds)))
      return failure();
  }
  return success();
}

} // namespace fsdpc::fsdp
