#include "passes/Builders.h"
#include "passes/Passes.h"
#include "passes/Patterns.h"
#include "passes/analysis/Aliases.h"
#include "passes/analysis/Calls.h"
#include "passes/analysis/Indexing.h"

using namespace mlir;

namespace fsdpc {

#define GEN_PASS_DEF_WIDENGRADIENTS
#include "passes/Passes.h.inc"

namespace {

/// The call that adds `gradient` up in bf16, from two terms or from an embedding's rows, for nothing else; or null.
compute::CallOp findNarrowSum(Value gradient) {
  auto call = findProducer<compute::CallOp>(gradient);
  if (!call || !dtypeOf(gradient).isBF16() || !hasOneConsumer(call))
    return nullptr;
  const auto isTerm = [&](Value term) { return dtypeOf(term).isBF16() && sizesOf(term) == sizesOf(call.getResult(0)); };
  auto sum = dyn_cast<compute::BinaryOp>(*call);
  auto rows = dyn_cast<compute::ScatterRowsOp>(*call);
  const bool fits = sum ? sum.addsTensors() && isTerm(sum.getLhs()) && isTerm(sum.getRhs()) : rows && !rows.getAddend();
  return fits ? call : nullptr;
}

compute::TensorType inF32(Value tensor) {
  return compute::typeOf(tensor).withElementType(Float32Type::get(tensor.getContext())).asRowMajor();
}

/// `narrow` in f32, made as soon as it can be.
Value widened(PatternRewriter &rewriter, Value narrow) {
  const OpBuilder::InsertionGuard guard(rewriter);
  compute::CallOp sum = findNarrowSum(narrow);
  if (!sum) {
    const OpResult whole = findWholeResult(narrow);
    rewriter.setInsertionPointAfterValue(whole ? Value(whole) : narrow);
    const Value source = whole ? createView(rewriter, whole, narrow.getType()) : narrow;
    return createCast(rewriter, source.getLoc(), source, inF32(narrow)).getResult(0);
  }
  rewriter.setInsertionPoint(sum);
  SmallVector<Value> inputs = sum.getInputs();
  if (auto rows = dyn_cast<compute::ScatterRowsOp>(*sum))
    inputs[rows.getGradientMutable().getOperandNumber()] =
        createCast(rewriter, sum.getLoc(), rows.getGradient(), inF32(rows.getGradient())).getResult(0);
  else
    llvm::transform(inputs, inputs.begin(), [&](Value term) { return widened(rewriter, term); });
  Operation *wide = rewriter.clone(*sum);
  rewriter.modifyOpInPlace(wide, [&] {
    wide->setOperands(inputs);
    wide->getResult(0).setType(inF32(sum.getResult(0)));
  });
  return createView(rewriter, wide->getResult(0), inF32(narrow));
}

LogicalResult widenGradient(fsdp::GradientOp gradient, PatternRewriter &rewriter) {
  auto cast = findProducer<compute::CastOp>(gradient.getValue());
  if (!cast || !findNarrowSum(cast.getInput()) || cast.getResult(0).getType() != inF32(cast.getInput()))
    return failure();
  rewriter.replaceAllOpUsesWith(cast, widened(rewriter, cast.getInput()));
  return success();
}

struct WidenGradientsPass : impl::WidenGradientsBase<WidenGradientsPass> {
  void runOnOperation() override {
    RewritePatternSet patterns(&getContext());
    patterns.add(widenGradient);
    const FrozenRewritePatternSet frozen(std::move(patterns));
    for (auto function : getOperation().getOps<fsdp::FuncOp>()) {
      if (function.getPrecision() != fsdp::Precision::Bf16Params)
        continue;
      walkAndApplyPatterns(function, frozen);
      eraseDeadOps(function);
    }
  }
};

} // namespace
} // namespace fsdpc
