#include "passes/Builders.h"
#include "passes/Passes.h"
#include "passes/Patterns.h"
#include "passes/analysis/Aliases.h"
#include "passes/analysis/Calls.h"

using namespace mlir;

namespace fsdpc {

#define GEN_PASS_DEF_DECOMPOSEROWS
#include "passes/Passes.h.inc"

namespace {

/// Builds the calls that replace one, in f32, on tensors of one shape and on what is broadcast to it.
class Rows {
public:
  Rows(PatternRewriter &builder, compute::CallOp call, Value rows) : builder(builder), call(call) {
    SmallVector<AffineExpr> sizes(compute::typeOf(rows).getSizes());
    whole = builder.getType<compute::TensorType>(builder.getF32Type(), sizes, ArrayRef<AffineExpr>());
    sizes.back() = builder.getAffineConstantExpr(1);
    perRow = builder.getType<compute::TensorType>(builder.getF32Type(), sizes, ArrayRef<AffineExpr>());
  }

  void decompose(compute::SoftmaxOp softmax) {
    const Value x = inF32(softmax.getInput());
    const Value shifted = subtract(x, reduce("aten.amax", x));
    const Value powers = apply("aten.exp", shifted);
    const Value sum = sumOfEachRow(powers);
    yield(softmax.isLog() ? subtract(shifted, apply("aten.log", sum))
                          : multiply(powers, apply("aten.reciprocal", sum)));
  }

  void decompose(compute::SoftmaxBackwardOp softmax) {
    const Value gradient = inF32(softmax.getGradient());
    const Value y = inF32(softmax.getOutput());
    const Value sum = sumOfEachRow(softmax.isLog() ? gradient : multiply(gradient, y));
    yield(softmax.isLog() ? subtract(gradient, multiply(apply("aten.exp", y), sum))
                          : multiply(y, subtract(gradient, sum)));
  }

  void decompose(compute::LayerNormOp norm) {
    const Value x = inF32(norm.getInput());
    const Value mean = meanOfEachRow(x);
    const Value centred = subtract(x, mean);
    const Value variance = meanOfEachRow(multiply(centred, centred));
    const Value padded =
        createCall(builder, call.getLoc(), "aten.add.Tensor", {variance, norm.getEpsilon()}, perRow).getResult(0);
    const Value scale = apply("aten.rsqrt", padded);
    Value y = multiply(centred, scale);
    y = norm.getWeight() ? multiply(y, inF32(norm.getWeight())) : y;
    for (const Value result : {norm.getBias() ? apply("aten.add.Tensor", y, inF32(norm.getBias())) : y, mean, scale})
      yield(result);
  }

  void decompose(compute::LayerNormBackwardOp norm) {
    const auto [ofInput, ofWeight, ofBias] = norm.getOutputMask();
    const Value gradient = inF32(norm.getGradient());
    const Value scale = inF32(norm.getRstd());
    const Value mean = inF32(norm.getMean());
    const Value normed = multiply(subtract(inF32(norm.getInput()), mean), scale);
    if (ofInput) {
      const Value weighted = norm.getWeight() ? multiply(gradient, inF32(norm.getWeight())) : gradient;
      const Value centred = subtract(weighted, meanOfEachRow(weighted));
      const Value along = multiply(normed, meanOfEachRow(multiply(weighted, normed)));
      yield(multiply(subtract(centred, along), scale));
    }
    if (ofWeight)
      yield(sumOfRows(multiply(gradient, normed)));
    if (ofBias)
      yield(sumOfRows(gradient));
  }

  ValueRange getResults() const { return results; }

private:
  Value converted(Value tensor, compute::TensorType type) {
    return tensor.getType() == type ? tensor : createCast(builder, call.getLoc(), tensor, type).getResult(0);
  }

  Value inF32(Value tensor) {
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
  Value subtract(Value a, Value b) { return apply("aten.sub.Tensor", a, b); }

  Value reduce(StringRef callee, Value tensor) {
    return createCall(builder, call.getLoc(), callee,
                      {tensor, builder.getI64ArrayAttr({-1}), builder.getBoolAttr(true)}, perRow)
        .getResult(0);
  }
  Value sumOfEachRow(Value tensor) { return reduce("aten.sum.dim_IntList", tensor); }
  Value meanOfEachRow(Value tensor) { return reduce("aten.mean.dim", tensor); }

  Value sumOfRows(Value tensor) {
    const auto dims = llvm::to_vector(llvm::seq<int64_t>(std::ssize(whole.getSizes()) - 1));
    const auto type = builder.getType<compute::TensorType>(builder.getF32Type(), whole.getSizes().take_back(),
                                                           ArrayRef<AffineExpr>());
    return createCall(builder, call.getLoc(), "aten.sum.dim_IntList", {tensor, builder.getI64ArrayAttr(dims)}, type)
        .getResult(0);
  }

  void yield(Value value) { results.push_back(converted(value, compute::typeOf(call.getResult(results.size())))); }

  PatternRewriter &builder;
  compute::CallOp call;
  compute::TensorType whole;
  compute::TensorType perRow;
  SmallVector<Value, 3> results;
};

/// Replaces a call, if a kernel can walk along the rows of `rows` and of its other inputs.
template <typename Call> LogicalResult decomposeAlong(Value rows, Call call, PatternRewriter &rewriter) {
  const auto hasRealRows = [](Value input) {
    const compute::TensorType type = compute::typeOf(input);
    return (dtypeOf(input).isF32() || dtypeOf(input).isBF16()) && !type.getSizes().empty() &&
           (type.getSizes().back() == 1 || type.getStrides().back() == 1);
  };
  const ArrayRef<AffineExpr> sizes = compute::typeOf(rows).getSizes();
  if (!isPlain(call) || sizes.size() < 2 || sizes.back() == 1 || llvm::is_contained(sizes, 0) ||
      !llvm::all_of(call.getInputs(), hasRealRows))
    return failure();
  Rows builder(rewriter, call, rows);
  builder.decompose(call);
  rewriter.replaceOp(call, builder.getResults());
  return success();
}

bool isLastDim(std::optional<size_t> dim, Value tensor) {
  return dim && *dim + 1 == compute::typeOf(tensor).getSizes().size();
}

bool hasConstantRowLength(Value tensor) {
  const ArrayRef<AffineExpr> sizes = compute::typeOf(tensor).getSizes();
  return !sizes.empty() && isa<AffineConstantExpr>(sizes.back());
}

LogicalResult decomposeSoftmax(compute::SoftmaxOp softmax, PatternRewriter &rewriter) {
  const Value rows = softmax.getInput();
  return isLastDim(softmax.getDim(), rows) ? decomposeAlong(rows, softmax, rewriter) : failure();
}

LogicalResult decomposeSoftmaxBackward(compute::SoftmaxBackwardOp softmax, PatternRewriter &rewriter) {
  const Value rows = softmax.getGradient();
  return isLastDim(softmax.getDim(), rows) ? decomposeAlong(rows, softmax, rewriter) : failure();
}

LogicalResult decomposeLayerNorm(compute::LayerNormOp norm, PatternRewriter &rewriter) {
  const Value rows = norm.getInput();
  return norm.getNormalisedRank() == 1 && hasConstantRowLength(rows) ? decomposeAlong(rows, norm, rewriter) : failure();
}

LogicalResult decomposeLayerNormBackward(compute::LayerNormBackwardOp norm, PatternRewriter &rewriter) {
  const Value rows = norm.getGradient();
  if (norm.getNormalisedRank() != 1 || !hasConstantRowLength(rows) || compute::hasUnnamedArguments(norm) ||
      std::cmp_not_equal(llvm::count(norm.getOutputMask(), true), norm.getNumResults()))
    return failure();
  return decomposeAlong(rows, norm, rewriter);
}

struct DecomposeRowsPass : impl::DecomposeRowsBase<DecomposeRowsPass> {
  void runOnOperation() override {
    RewritePatternSet patterns(&getContext());
    addCallPattern<compute::SoftmaxOp>(patterns, decomposeSoftmax);
    addCallPattern<compute::SoftmaxBackwardOp>(patterns, decomposeSoftmaxBackward);
    addCallPattern<compute::LayerNormOp>(patterns, decomposeLayerNorm);
    addCallPattern<compute::LayerNormBackwardOp>(patterns, decomposeLayerNormBackward);
    const FrozenRewritePatternSet frozen(std::move(patterns));
    for (auto function : getOperation().getOps<fsdp::FuncOp>()) {
      walkAndApplyPatterns(function, frozen);
      eraseDeadOps(function);
    }
  }
};

} // namespace
} // namespace fsdpc
