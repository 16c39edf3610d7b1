#include "passes/Passes.h"
#include "passes/Patterns.h"
#include "passes/analysis/Aliases.h"
#include "passes/analysis/Calls.h"
#include "passes/analysis/Indexing.h"

using namespace mlir;

namespace fsdpc {

#define GEN_PASS_DEF_FOLDPRODUCTS
#include "passes/Passes.h.inc"

namespace {

/// Equal casts are shared only among neighbours. CSE would also share distant ones, and keep their copy alive between.
void shareCasts(fsdp::FuncOp function) {
  constexpr size_t kWindow = 6;
  IRRewriter rewriter(function.getContext());
  SmallVector<compute::CallOp> recent;
  for (auto call : llvm::make_early_inc_range(function.getOps<compute::CallOp>())) {
    const auto isSame = [&](compute::CallOp other) {
      return isa<compute::CastOp>(*other) && isPlain(other) && llvm::equal(other.getInputs(), call.getInputs()) &&
             llvm::equal(other.getResultTypes(), call.getResultTypes());
    };
    const auto window = ArrayRef(recent).take_back(kWindow);
    const auto *same = isa<compute::CastOp>(*call) && isPlain(call) ? llvm::find_if(window, isSame) : window.end();
    if (same != window.end())
      rewriter.replaceOp(call, *same);
    else
      recent.push_back(call);
  }
}

/// A matmul in bf16 whose result is only cast to be a gradient yields f32 itself.
LogicalResult widenMatmul(compute::CastOp cast, PatternRewriter &rewriter) {
  const Value wide = cast.getResult(0);
  auto matmul = findProducer<compute::MatmulOp>(cast.getInput());
  if (!isPlain(cast) || !matmul || !matmul.isMm() || !hasOneConsumer(matmul) || !dtypeOf(matmul.getResult(0)).isBF16())
    return failure();
  const SmallVector<OpOperand *> uses = getConsumers(wide);
  if (!dtypeOf(wide).isF32() || !findWholeResult(wide) || uses.size() != 1 ||
      !isa<fsdp::GradientOp>(uses[0]->getOwner()))
    return failure();
  rewriter.setInsertionPoint(matmul);
  const Type type = compute::typeOf(matmul.getResult(0)).withElementType(dtypeOf(wide));
  auto widened = compute::createWideMatmul(rewriter, matmul.getLoc(), matmul.getLhs(), matmul.getRhs(), type);
  rewriter.replaceOp(cast, createView(rewriter, widened.getResult(0), wide.getType()));
  return success();
}

/// Whether both are matmuls, and each element of the first is the longer sum.
bool hasLongerSums(OpResult first, OpResult second) {
  const auto lengthOf = [](OpResult result) {
    auto matmul = findProducer<compute::MatmulOp>(result);
    return matmul && matmul.isMm() ? dyn_cast<AffineConstantExpr>(compute::typeOf(matmul.getLhs()).getSizes()[1])
                                   : nullptr;
  };
  const AffineConstantExpr ofFirst = lengthOf(first);
  const AffineConstantExpr ofSecond = lengthOf(second);
  return ofFirst && ofSecond && ofFirst.getValue() > ofSecond.getValue();
}

/// One term of a sum, if it is a matmul or an embedding's gradient, adds itself to the other.
LogicalResult foldSum(compute::BinaryOp sum, PatternRewriter &rewriter) {
  const Value result = sum.getResult(0);
  const bool takesBf16 = dtypeOf(result).isBF16() && targetsCuda(sum->getParentOfType<ModuleOp>());
  const auto isWhole = [&](Value term) {
    const OpResult whole = findWholeResult(term);
    return whole && (dtypeOf(term).isF32() || (takesBf16 && isa<compute::MatmulOp>(whole.getOwner()))) &&
           dtypeOf(term) == dtypeOf(result) && sizesOf(term) == sizesOf(result) && getConsumers(whole).size() == 1;
  };
  if (!sum.addsTensors() || !isPlain(sum) || sum.getNumResults() != 1 || !isWhole(sum.getLhs()) ||
      !isWhole(sum.getRhs()) || !findWholeResult(result))
    return failure();
  OpResult addend = findWholeResult(sum.getLhs());
  OpResult adding = findWholeResult(sum.getRhs());
  if (!addend.getOwner()->isBeforeInBlock(adding.getOwner()))
    std::swap(addend, adding);
  rewriter.setInsertionPointAfterValue(adding);
  if (hasLongerSums(addend, adding))
    std::swap(addend, adding);
  auto term = cast<compute::CallOp>(adding.getOwner());
  auto matmul = dyn_cast<compute::MatmulOp>(*term);
  auto rows = dyn_cast<compute::ScatterRowsOp>(*term);
  if (!isPlain(term) || !(matmul ? matmul.isMm() : rows && !rows.getAddend() && !rows.scalesByFrequency()))
    return failure();
  const Value start = createView(rewriter, addend, adding.getType());
  const Location loc = term.getLoc();
  const Value folded =
      matmul
          ? compute::createAddMatmul(rewriter, loc, start, matmul.getLhs(), matmul.getRhs()).getResult(0)
          : compute::createAddRows(rewriter, loc, start, rows.getGradient(), rows.getIndices(), rows.getPaddingIndex())
                .getResult(0);
  rewriter.replaceOp(sum, createView(rewriter, folded, result.getType()));
  return success();
}

struct FoldProductsPass : impl::FoldProductsBase<FoldProductsPass> {
  void runOnOperation() override {
    RewritePatternSet patterns(&getContext());
    addCallPattern<compute::CastOp>(patterns, widenMatmul);
    addCallPattern<compute::BinaryOp>(patterns, foldSum);
    const FrozenRewritePatternSet frozen(std::move(patterns));
    for (auto function : getOperation().getOps<fsdp::FuncOp>()) {
      shareCasts(function);
      walkAndApplyPatterns(function, frozen);
      eraseDeadOps(function);
    }
  }
};

} // namespace
} // namespace fsdpc
