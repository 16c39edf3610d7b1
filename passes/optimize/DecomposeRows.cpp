#include "passes/Builders.h"
#include "passes/Passes.h"
#include "passes/analysis/Aliases.h"
#include "passes/analysis/Calls.h"

using namespace mlir;

namespace fsdpc {

#define GEN_PASS_DEF_DECOMPOSEROWS
#include "passes/Passes.h.inc"

namespace {

/// Builds calls in f32, on tensors of one shape and on what is broadcast to it.
class Rows {
public:
  explicit Rows(compute::CallOp call) : builder(call), call(call) {
    SmallVector<AffineExpr> sizes(compute::typeOf(call.getInputs()[0]).getSizes());
    whole = builder.getType<compute::TensorType>(builder.getF32Type(), sizes, ArrayRef<AffineExpr>());
    sizes.back() = builder.getAffineConstantExpr(1);
    perRow = builder.getType<compute::TensorType>(builder.getF32Type(), sizes, ArrayRef<AffineExpr>());
  }

  void softmax(bool isLog) {
    const Value x = argument(0);
    const Value shifted = apply("aten.sub.Tensor", x, reduce("aten.amax", x));
    const Value powers = apply("aten.exp", shifted);
    const Value sum = reduce("aten.sum.dim_IntList", powers);
    yield(isLog ? apply("aten.sub.Tensor", shifted, apply("aten.log", sum))
                : multiply(powers, apply("aten.reciprocal", sum)));
  }

  void softmaxBackward(bool isLog) {
    const Value gradient = argument(0);
    const Value y = argument(1);
    const Value sum = reduce("aten.sum.dim_IntList", isLog ? gradient : multiply(gradient, y));
    yield(isLog ? apply("aten.sub.Tensor", gradient, multiply(apply("aten.exp", y), sum))
                : multiply(y, apply("aten.sub.Tensor", gradient, sum)));
  }

  /// (input, shape, weight, bias, epsilon) -> (output, mean, 1 / deviation)
  void layerNorm() {
    const Value x = argument(0);
    const Value mean = reduce("aten.mean.dim", x);
    const Value centred = apply("aten.sub.Tensor", x, mean);
    const Value variance = reduce("aten.mean.dim", multiply(centred, centred));
    const Value padded =
        createCall(builder, call.getLoc(), "aten.add.Tensor", {variance, argumentOf(call, 4)}, perRow).getResult(0);
    const Value scale = apply("aten.rsqrt", padded);
    Value y = multiply(centred, scale);
    y = tensorOf(call, 2) ? multiply(y, argument(2)) : y;
    for (const Value result : {tensorOf(call, 3) ? apply("aten.add.Tensor", y, argument(3)) : y, mean, scale})
      yield(result);
  }

  /// (gradient, input, shape, mean, 1 / deviation, weight, bias, which gradients) -> those of input, weight and bias
  void layerNormBackward() {
    const auto wanted = llvm::to_vector(cast<ArrayAttr>(argumentOf(call, 7)).getAsValueRange<BoolAttr>());
    const Value gradient = argument(0);
    const Value scale = argument(4);
    const Value normed = multiply(apply("aten.sub.Tensor", argument(1), argument(3)), scale);
    if (wanted[0]) {
      const Value weighted = tensorOf(call, 5) ? multiply(gradient, argument(5)) : gradient;
      const Value centred = apply("aten.sub.Tensor", weighted, reduce("aten.mean.dim", weighted));
      const Value along = multiply(normed, reduce("aten.mean.dim", multiply(weighted, normed)));
      yield(multiply(apply("aten.sub.Tensor", centred, along), scale));
    }
    if (wanted[1])
      yield(sumOfRows(multiply(gradient, normed)));
    if (wanted[2])
      yield(sumOfRows(gradient));
  }

private:
  Value converted(Value tensor, compute::TensorType type) {
    return tensor.getType() == type ? tensor : createCast(builder, call.getLoc(), tensor, type).getResult(0);
  }

  Value argument(size_t number) {
    const Value tensor = tensorOf(call, number);
    return dtypeOf(tensor).isF32()
               ? tensor
               : converted(tensor, compute::typeOf(tensor).withElementType(builder.getF32Type()).asRowMajor());
  }

  /// The first input has the larger shape.
  template <typename... More> Value apply(StringRef callee, Value first, More... more) {
    const Type type = compute::typeOf(first).asRowMajor();
    return compute::CallOp::create(builder, call.getLoc(), callee, ValueRange{first, more...}, type).getResult(0);
  }
  Value multiply(Value a, Value b) { return apply("aten.mul.Tensor", a, b); }

  Value reduce(StringRef callee, Value tensor) {
    return createCall(builder, call.getLoc(), callee,
                      {tensor, builder.getI64ArrayAttr({-1}), builder.getBoolAttr(true)}, perRow)
        .getResult(0);
  }

  Value sumOfRows(Value tensor) {
    const auto dims = llvm::to_vector(llvm::seq<int64_t>(std::ssize(whole.getSizes()) - 1));
    const auto type = builder.getType<compute::TensorType>(builder.getF32Type(), whole.getSizes().take_back(),
                                                           ArrayRef<AffineExpr>());
    return createCall(builder, call.getLoc(), "aten.sum.dim_IntList", {tensor, builder.getI64ArrayAttr(dims)}, type)
        .getResult(0);
  }

  void yield(Value value) {
    Value result = call.getResult(yielded++);
    result.replaceAllUsesWith(converted(value, compute::typeOf(result)));
  }

  OpBuilder builder;
  compute::CallOp call;
  compute::TensorType whole;
  compute::TensorType perRow;
  unsigned yielded = 0;
};

/// Whether its first input is rows that a kernel can walk along.
bool takesRows(compute::CallOp call) {
  const auto isReal = [](Value input) { return dtypeOf(input).isF32() || dtypeOf(input).isBF16(); };
  if (!isPlain(call) || !tensorOf(call, 0) || call.getNumResults() == 0 || !llvm::all_of(call.getInputs(), isReal))
    return false;
  const auto hasRows = [](Value input) {
    const compute::TensorType type = compute::typeOf(input);
    return !type.getSizes().empty() && (type.getSizes().back() == 1 || type.getStrides().back() == 1);
  };
  const ArrayRef<AffineExpr> sizes = compute::typeOf(call.getInputs()[0]).getSizes();
  return sizes.size() >= 2 && sizes.back() != 1 && !llvm::is_contained(sizes, 0) &&
         llvm::all_of(call.getInputs(), hasRows);
}

void decompose(compute::CallOp call) {
  if (!takesRows(call))
    return;
  const StringRef callee = call.getCallee();
  const ArrayRef<AffineExpr> sizes = compute::typeOf(call.getInputs()[0]).getSizes();
  const auto isLastDim = [&](size_t number) {
    return dimOf(argumentOf(call, number), sizes.size()) == sizes.size() - 1;
  };
  const auto isOneDim = [&](size_t number) {
    auto shape = dyn_cast_if_present<ArrayAttr>(argumentOf(call, number));
    return shape && shape.size() == 1 && isa<AffineConstantExpr>(sizes.back());
  };
  if ((callee == "aten._softmax" || callee == "aten._log_softmax") && isLastDim(1))
    Rows(call).softmax(callee.contains("log"));
  else if ((callee == "aten._softmax_backward_data" || callee == "aten._log_softmax_backward_data") && isLastDim(2))
    Rows(call).softmaxBackward(callee.contains("log"));
  else if (callee == "aten.native_layer_norm" && isOneDim(1) && call.getNumResults() == 3)
    Rows(call).layerNorm();
  else if (callee == "aten.native_layer_norm_backward" && isOneDim(2) && call.getArguments().size() == 8)
    Rows(call).layerNormBackward();
}

struct DecomposeRowsPass : impl::DecomposeRowsBase<DecomposeRowsPass> {
  void runOnOperation() override {
    for (auto function : getOperation().getOps<fsdp::FuncOp>()) {
      llvm::for_each(llvm::to_vector(function.getOps<compute::CallOp>()), decompose);
      eraseDeadOps(function);
    }
  }
};

} // namespace
} // namespace fsdpc
