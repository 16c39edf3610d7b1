#include "dialects/fsdp/Transfers.h"

using namespace mlir;

namespace fsdpc::fsdp {
namespace {

/// The size of the process group over `axes`, or 0 after an error.
int64_t resolveGroupSize(Operation *user, ArrayAttr axes) {
  auto mesh = findDeclaration<MeshOp>(user->getParentOfType<ModuleOp>());
  const std::optional<ProcessGroup> group = mesh ? mesh.getGroup(axes) : std::nullopt;
  if (!group)
    user->emitOpError("needs a mesh that has the axes ") << axes << ", next to each other and in this order";
  return group ? group->size : 0;
}

LogicalResult verifyPart(Operation *user, compute::TensorType part, compute::TensorType whole, int64_t ranks) {
  if (part.getElementType() != whole.getElementType() || whole.getNumElements() % ranks != 0 ||
      whole.getNumElements() / ranks != part.getNumElements())
    return user->emitOpError("has ") << part << " for one of " << ranks << " equal parts of " << whole;
  return success();
}

/// Reports an op that does not yield one tensor of its operand's dtype and rank, both row-major.
bool yieldsOneLike(Operation *op, compute::TensorType own) {
  const ArrayRef<Type> types = cast<PendingType>(op->getResult(0).getType()).getTypes();
  const auto result = types.size() == 1 ? dyn_cast<compute::TensorType>(types[0]) : nullptr;
  const bool isLike = result && result.isRowMajor() && own.isRowMajor() &&
                      result.getElementType() == own.getElementType() &&
                      result.getSizes().size() == own.getSizes().size();
  if (!isLike)
    op->emitOpError("must take a row-major tensor, and yield one of the same dtype and rank");
  return isLike;
}

LogicalResult verifyPairs(Transfer op) {
  if (op.getSources().empty() || op.getSources().size() != op.getTargets().size())
    return op.emitOpError("has ") << op.getSources().size() << " sources and " << op.getTargets().size() << " targets";
  if (DenseSet<Value>(op.getTargets().begin(), op.getTargets().end()).size() != op.getTargets().size())
    return op.emitOpError("lists a target twice");
  if (!op.getAfter())
    return success();
  auto earlier = op.getAfter().getDefiningOp<Asynchronous>();
  if (!earlier || earlier.getStream() != op.getStream())
    return op.emitOpError("can only come after an op on its own stream");
  return success();
}

} // namespace

ParseResult parseAxes(OpAsmParser &parser, ArrayAttr &axes) {
  SmallVector<StringRef> names;
  if (parser.parseCommaSeparatedList(AsmParser::Delimiter::Square,
                                     [&] { return parser.parseKeyword(&names.emplace_back()); }))
    return failure();
  axes = parser.getBuilder().getStrArrayAttr(names);
  return success();
}

void printAxes(OpAsmPrinter &printer, Operation * /*op*/, ArrayAttr axes) {
  llvm::interleaveComma(axes.getAsValueRange<StringAttr>(), printer << '[');
  printer << ']';
}

ParseResult parseModes(OpAsmParser &parser, ModesAttr &modes) {
  Modes all = Modes::None;
  const auto parseMode = [&]() -> ParseResult {
    const SMLoc start = parser.getCurrentLocation();
    StringRef name;
    if (parser.parseKeyword(&name))
      return failure();
    const Modes mode = symbolizeModes(name).value_or(Modes::None);
    if (mode == Modes::None)
      return parser.emitError(start, "there is no mode '") << name << "'; there are " << stringifyModes(kAllModes);
    all = all | mode;
    return success();
  };
  if (parser.parseCommaSeparatedList(AsmParser::Delimiter::Square, parseMode))
    return failure();
  modes = ModesAttr::get(parser.getContext(), all);
  return success();
}

void printModes(OpAsmPrinter &printer, Operation * /*op*/, ModesAttr modes) {
  printer << '[' << (modes.getValue() == Modes::None ? "" : stringifyModes(modes.getValue())) << ']';
}

ParseResult parseTensorList(OpAsmParser &parser, SmallVectorImpl<Type> &types) {
  return compute::parseTensors(parser, types);
}

void printTensorList(OpAsmPrinter &printer, Operation * /*op*/, TypeRange types) {
  compute::printTensors(printer, types);
}

std::string getDefaultLabel(Operation *op) {
  std::string label = op->getName().stripDialect().str();
  std::ranges::replace(label, '_', '-');
  return label;
}

int64_t countBytes(TypeRange tensors) {
  int64_t bytes = 0;
  for (const Type type : tensors)
    if (const auto tensor = cast<compute::TensorType>(type); tensor.isStatic())
      bytes += tensor.getNumElements() * tensor.getElementBytes();
  return bytes;
}

int64_t countMovedBytes(Transfer op) {
  const int64_t read = countBytes(op.getSources().getTypes());
  const int64_t written = countBytes(op.getTargets().getTypes());
  return op.getCommunicator() == Communicator::None ? read + written : std::max(read, written);
}

LogicalResult verifyCollective(Transfer op, TargetSize size) {
  const int64_t ranks = resolveGroupSize(op, op.getAxes());
  if (ranks == 0 || failed(verifyPairs(op)))
    return failure();
  for (auto [source, target] : llvm::zip_equal(op.getSources(), op.getTargets())) {
    compute::TensorType part = compute::typeOf(source);
    compute::TensorType whole = compute::typeOf(target);
    if (size == TargetSize::Scattered)
      std::swap(part, whole);
    if (failed(verifyPart(op, part, whole, size == TargetSize::Equal ? 1 : ranks)))
      return failure();
    if (op.getCommunicator() == Communicator::Reductions && !isa<Float32Type, Float64Type>(part.getElementType()))
      return op.emitOpError("sums f32 and f64 only");
  }
  return success();
}

LogicalResult verifyReduceScatter(Transfer op) {
  const auto isGradientShard = [](Value target) {
    auto read = target.getDefiningOp<ReadOp>();
    return read && read.getSlot() == Slot::Gradient;
  };
  if (op.getUpdating() && !llvm::all_of(op.getTargets(), isGradientShard))
    return op.emitOpError("is updating, so its targets must be gradient shards");
  return verifyCollective(op, TargetSize::Scattered);
}

LogicalResult verifyCopy(Transfer op) {
  const auto isDense = [](Value tensor) {
    return compute::typeOf(tensor).isStatic() && compute::typeOf(tensor).isRowMajor();
  };
  if (failed(verifyPairs(op)))
    return failure();
  for (auto [source, target] : llvm::zip_equal(op.getSources(), op.getTargets()))
    if (source.getType() != target.getType() &&
        (!isDense(source) || !isDense(target) ||
         compute::typeOf(source).getNumElements() != compute::typeOf(target).getNumElements()))
      return op.emitOpError("copies ") << source.getType() << " to " << target.getType();
  return success();
}

std::string CopyOp::getLabel() {
  if (getAddingModes() != Modes::None)
    return "adding up gradients";
  return llvm::equal(getSources().getTypes(), getTargets().getTypes()) ? "copy" : "rounding";
}

LogicalResult ShardViewOp::verify() {
  const int64_t ranks = resolveGroupSize(*this, getAxes());
  return ranks == 0 ? failure() : verifyPart(*this, getType(), getSource().getType(), ranks);
}

LogicalResult AllReduceOp::verify() {
  if (!getValue().getType().isRowMajor() || !getValue().getType().getElementType().isF64())
    return emitOpError("sums row-major f64 tensors only");
  return success(resolveGroupSize(*this, getAxes()) != 0);
}

LogicalResult ExchangeOp::verify() {
  const compute::TensorType own = getValue().getType();
  const ArrayRef<Type> types = getPending().getType().getTypes();
  const auto result = types.size() == 2 ? dyn_cast<compute::TensorType>(types[0]) : nullptr;
  if (!result || !result.isStatic() || !result.isRowMajor() || types[1] != own)
    return emitOpError("must yield a row-major result of constant shape, and a staging buffer of the type ") << own;
  if (reduces() && !own.getElementType().isF64() &&
      (getKind() == ExchangeKind::Maximum || !own.getElementType().isF32()))
    return emitOpError("sums f32 and f64 only, and takes the maximum of f64");
  auto mesh = findDeclaration<MeshOp>((*this)->getParentOfType<ModuleOp>());
  if (getRoot().has_value() != (getKind() == ExchangeKind::Broadcast) ||
      (mesh && getRoot().value_or(0) >= static_cast<uint64_t>(mesh.getRanks())))
    return emitOpError("must name one of the mesh's ranks if it is a broadcast, and none otherwise");
  if (getKind() != ExchangeKind::AllGather && getKind() != ExchangeKind::ReduceScatter && result != own)
    return emitOpError("must yield the type of its operand");
  if (!mesh)
    return success();
  const int64_t ranks = mesh.getRanks();
  if (getKind() == ExchangeKind::AllToAll && own.getNumElements() % ranks != 0)
    return emitOpError("has ") << own << ", which has no " << ranks << " equal parts";
  if (getKind() == ExchangeKind::AllGather)
    return verifyPart(*this, own, result, ranks);
  return getKind() == ExchangeKind::ReduceScatter ? verifyPart(*this, result, own, ranks) : success();
}

LogicalResult ShuffleOp::verify() {
  const compute::TensorType own = getValue().getType();
  if (!yieldsOneLike(*this, own))
    return failure();
  const compute::TensorType result = getResultType();
  const size_t rank = own.getSizes().size();
  if (getJoined() >= rank || getSplit() >= rank)
    return emitOpError("must join one of the ") << rank << " dimensions, and may split another";
  if (getAxis() != kExpertAxis && getAxis() != kContextAxis && getAxis() != kTensorAxis)
    return emitOpError("must be over expert, context or tensor");
  if (regroups() &&
      (getJoined() != 0 || rank != 2 || !own.isStatic() || !result.isStatic() ||
       own.getNumElements() != result.getNumElements() || getFoldsJoined() || getFoldsSplit() || getIdleSendsZeros()))
    return emitOpError("can only regroup the unfolded rows of a matrix, and must keep its number of elements");
  for (auto [dim, one, other] : llvm::enumerate(own.getSizes(), result.getSizes()))
    if (one != other && !regroups() && dim != getJoined() && dim != getSplit())
      return emitOpError("changes dimension ") << dim << ", which it neither joins nor splits";
  return success(resolveGroupSize(*this, ArrayAttr::get(getContext(), getAxisAttr())) != 0);
}

LogicalResult DispatchOp::verify() {
  const int64_t ranks = resolveGroupSize(*this, Builder(getContext()).getStrArrayAttr({kExpertAxis}));
  if (ranks == 0 || !yieldsOneLike(*this, getValue().getType()))
    return failure();
  const compute::TensorType ends = getEnds().getType();
  if (!ends.getElementType().isInteger(32) || ends.getSizes().size() != 2 || ends.getShape()[0] != ranks)
    return emitOpError("needs an i32 for each of ") << ranks << " ranks and each expert, not " << ends;
  const ArrayRef<AffineExpr> own = getOwnType().getSizes();
  const ArrayRef<AffineExpr> served = (getGoesBack() ? getValue().getType() : getResultType()).getSizes();
  if (own.size() != 2 || own[1] != served[1] || !isa<AffineConstantExpr>(own[1]) ||
      served[0] != getAffineSymbolExpr(getRoute(), getContext()))
    return emitOpError("must move rows of one constant size, of which the experts have s") << getRoute();
  return success();
}

LogicalResult WaitOp::verify() {
  if (!llvm::equal(getResultTypes(), getPending().getType().getTypes()))
    return emitOpError("must yield the tensors of ") << getPending().getType();
  return success();
}

} // namespace fsdpc::fsdp
