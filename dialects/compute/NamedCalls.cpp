#include "dialects/compute/NamedCalls.h"

using namespace mlir;

namespace fsdpc::compute {
namespace {

/// Replaces an argument that is no list by a tensor, or by `none` if that is null.
void setTensor(CallOp call, size_t number, Value tensor) {
  setArgument(call, number, UnitAttr::get(call.getContext()));
  if (!tensor)
    return;
  SmallVector<Attribute> arguments(call.getArguments().getValue());
  SmallVector<Value> inputs(call.getInputs());
  inputs.insert(inputs.begin() + llvm::count_if(ArrayRef(arguments).take_front(number), llvm::IsaPred<OperandAttr>),
                tensor);
  arguments[number] = OperandAttr::get(call.getContext());
  call.getInputsMutable().assign(inputs);
  call.setArgumentsAttr(ArrayAttr::get(call.getContext(), arguments));
}

} // namespace

size_t NamedCall::position(StringRef name) {
  if (const std::optional<size_t> number = findArgument(*this, name))
    return *number;
  llvm::report_fatal_error("the signature of " + getCallee() + " has no argument `" + name + "`");
}

MatmulOp createWideMatmul(OpBuilder &builder, Location loc, Value lhs, Value rhs, Type result) {
  return cast<MatmulOp>(*createCall(builder, loc, calleeFor(Kind::WideMatmul), {lhs, rhs}, result));
}

MatmulOp createAddMatmul(OpBuilder &builder, Location loc, Value addend, Value lhs, Value rhs) {
  return cast<MatmulOp>(*createCall(builder, loc, calleeFor(Kind::AddMatmul), {addend, lhs, rhs}, addend.getType()));
}

ScatterRowsOp createAddRows(OpBuilder &builder, Location loc, Value addend, Value gradient, Value indices,
                            Attribute paddingIndex) {
  return cast<ScatterRowsOp>(
      *createCall(builder, loc, calleeFor(Kind::AddRows), {addend, gradient, indices, paddingIndex}, addend.getType()));
}

Visibility AnyAttentionOp::getVisibility() {
  const auto side = [&](StringRef name) -> AffineExpr {
    if (auto size = dyn_cast_if_present<SizeAttr>(argument(name)))
      return size.getExpr();
    const std::optional<int64_t> number = integerOf(argument(name));
    return number ? getAffineConstantExpr(*number, getContext()) : nullptr;
  };
  return {getMask(),           isCausal(), tensor("query_groups"), tensor("key_groups"), side("window_before"),
          side("window_after")};
}

void AnyAttentionOp::setVisibility(const Visibility &visibility) {
  Builder builder(getContext());
  const auto side = [&](AffineExpr size) -> Attribute {
    if (auto number = dyn_cast_if_present<AffineConstantExpr>(size))
      return builder.getI64IntegerAttr(number.getValue());
    return size ? Attribute(builder.getAttr<SizeAttr>(size)) : builder.getUnitAttr();
  };
  SmallVector<Attribute> all(getArguments().getValue());
  all.resize(position("window_after") + 1, builder.getUnitAttr());
  setArgumentsAttr(builder.getArrayAttr(all));
  setTensor(*this, position("mask"), visibility.mask);
  setArgument(*this, position("causal"), builder.getBoolAttr(visibility.isCausal));
  setTensor(*this, position("query_groups"), visibility.queryGroups);
  setTensor(*this, position("key_groups"), visibility.keyGroups);
  setArgument(*this, position("window_before"), side(visibility.before));
  setArgument(*this, position("window_after"), side(visibility.after));
  ArrayRef<Attribute> given = getArguments().getValue();
  while (isa<UnitAttr>(given.back()))
    given = given.drop_back();
  setArgumentsAttr(builder.getArrayAttr(given));
}

LogicalResult AnyAttentionOp::verifyGroups() {
  if (!tensor("query_groups") != !tensor("key_groups"))
    return emitOpError("of ") << getCallee() << " needs both `query_groups` and `key_groups`, or neither";
  for (auto [name, heads] : {std::pair("query_groups", getQuery()), {"key_groups", getKey()}}) {
    if (!tensor(name))
      continue;
    const TensorType given = typeOf(tensor(name));
    const ArrayRef<AffineExpr> sizes = typeOf(heads).getSizes();
    if (!given.getElementType().isInteger(64) || given.getSizes() != ArrayRef{sizes[0], sizes[2]})
      return emitOpError("of ") << getCallee() << " needs an i64 for each sample and token of " << heads.getType()
                                << " in `" << name << "`, not " << given;
  }
  return success();
}

void AnyAttentionOp::selectCudaKernel() {
  setCallee(calleeFor(isBackward() ? Kind::CudaAttentionBackward : Kind::CudaAttention));
}

LinearCrossEntropyOp createLinearCrossEntropy(OpBuilder &builder, Location loc,
                                              const LinearCrossEntropyOperands &operands, Type loss, Type chunk,
                                              std::array<bool, 3> wanted) {
  const SmallVector<int64_t> shape = typeOf(operands.weight).getShape();
  const int64_t width = shape[0];
  const int64_t classes = shape[1];
  const Type lossOfEachRow = typeOf(operands.labels).withElementType(builder.getF64Type()).asRowMajor();
  const std::array<Type, 3> gradients = {typeOf(operands.input).asRowMajor(),
                                         TensorType::get(builder.getF32Type(), {classes, width}),
                                         TensorType::get(builder.getF32Type(), {classes})};
  SmallVector<Type> results = {loss, chunk, lossOfEachRow};
  for (auto [isWanted, type] : llvm::zip_equal(wanted, gradients))
    if (isWanted)
      results.push_back(type);
  return cast<LinearCrossEntropyOp>(*createCall(builder, loc, calleeFor(Kind::LinearCrossEntropy),
                                                {operands.input, operands.weight, operands.bias, operands.labels,
                                                 operands.ignoredLabel, builder.getBoolArrayAttr(wanted)},
                                                results));
}

SmallVector<size_t, 2> ShuffleCallOp::getMovedDims() {
  SmallVector<size_t, 2> dims;
  for (const StringRef name : {"joined", "split"})
    if (const std::optional<size_t> found = dim(name, getInput()))
      dims.push_back(*found);
  return dims;
}

std::array<Value, 3> LinearCrossEntropyOp::getEachGradient() {
  std::array<Value, 3> gradients;
  auto next = getGradients().begin();
  for (auto [gradient, isWanted] :
       llvm::zip_equal(gradients, cast<ArrayAttr>(argument("output_mask")).getAsValueRange<BoolAttr>()))
    if (isWanted && next != getGradients().end())
      gradient = *next++;
  return gradients;
}

std::array<bool, 3> LayerNormBackwardOp::getOutputMask() {
  std::array<bool, 3> mask{};
  llvm::copy(cast<ArrayAttr>(argument("output_mask")).getAsValueRange<BoolAttr>(), mask.begin());
  return mask;
}

CastOp createCast(OpBuilder &builder, Location loc, Value tensor, TensorType type) {
  const Attribute dtype = TypeAttr::get(type.getElementType());
  return cast<CastOp>(*createCall(builder, loc, calleeFor(Kind::Cast), {tensor, dtype}, type));
}

} // namespace fsdpc::compute
