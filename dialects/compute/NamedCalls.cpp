#include "dialects/compute/NamedCalls.h"

using namespace mlir;

namespace fsdpc::compute {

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

void AnyAttentionOp::removeMask() { setArgument(*this, position("mask"), UnitAttr::get(getContext())); }

void AnyAttentionOp::makeCausal() { setArgument(*this, position("causal"), BoolAttr::get(getContext(), true)); }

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
