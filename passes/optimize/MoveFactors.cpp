#include "passes/Passes.h"
#include "passes/Patterns.h"
#include "passes/analysis/Aliases.h"
#include "passes/analysis/Calls.h"

#include "llvm/ADT/MapVector.h"

using namespace mlir;

namespace fsdpc {

#define GEN_PASS_DEF_MOVEFACTORS
#include "passes/Passes.h.inc"

namespace {

enum class MatmulTensor : uint8_t { Lhs, Rhs, Result };

/// The one of a matmul's three sizes that this tensor does not have.
AffineExpr sizeMissingFrom(MatmulTensor tensor, compute::MatmulOp matmul) {
  if (tensor == MatmulTensor::Lhs)
    return compute::typeOf(matmul.getRhs()).getSizes()[1];
  return compute::typeOf(matmul.getLhs()).getSizes()[tensor == MatmulTensor::Rhs ? 0 : 1];
}

/// A tensor of the matmul that is much smaller than `large`, at any batch.
std::optional<MatmulTensor> findSmaller(compute::MatmulOp matmul, MatmulTensor large) {
  constexpr int64_t kMinRatio = 8;
  const auto thin = dyn_cast<AffineConstantExpr>(sizeMissingFrom(large, matmul));
  for (const MatmulTensor other : {MatmulTensor::Lhs, MatmulTensor::Rhs, MatmulTensor::Result}) {
    const auto wide = dyn_cast<AffineConstantExpr>(sizeMissingFrom(other, matmul));
    if (other != large && thin && wide && wide.getValue() >= kMinRatio * thin.getValue())
      return other;
  }
  return std::nullopt;
}

void applyFactor(PatternRewriter &rewriter, compute::MultiplyOp factor, compute::MatmulOp matmul, MatmulTensor which) {
  const auto times = [&](Value tensor) {
    return createCall(rewriter, factor.getLoc(), factor.getCallee(), {tensor, factor.getFactor()},
                      compute::typeOf(tensor).asRowMajor());
  };
  if (which == MatmulTensor::Result) {
    rewriter.setInsertionPointAfter(matmul);
    const Value result = matmul.getResult(0);
    auto scaled = times(result);
    rewriter.replaceAllUsesExcept(result, scaled.getResult(0), scaled);
    return;
  }
  rewriter.setInsertionPoint(matmul);
  OpOperand &operand = matmul->getOpOperand(which == MatmulTensor::Lhs ? 0 : 1);
  rewriter.modifyOpInPlace(matmul, [&] { operand.set(times(operand.get()).getResult(0)); });
}

bool isPlainMm(compute::MatmulOp matmul) {
  return matmul && matmul.isMm() && isPlain(matmul) && compute::typeOf(matmul.getResult(0)).isRowMajor();
}

bool moveIntoProducer(compute::MultiplyOp factor, PatternRewriter &rewriter) {
  auto matmul = findProducer<compute::MatmulOp>(factor.getInput());
  const auto smaller =
      isPlainMm(matmul) && hasOneConsumer(matmul) ? findSmaller(matmul, MatmulTensor::Result) : std::nullopt;
  if (smaller)
    applyFactor(rewriter, factor, matmul, *smaller);
  return smaller.has_value();
}

bool moveIntoConsumers(compute::MultiplyOp factor, PatternRewriter &rewriter) {
  llvm::MapVector<Operation *, MatmulTensor> moves;
  for (OpOperand *use : getConsumers(factor.getResult(0))) {
    auto matmul = dyn_cast<compute::MatmulOp>(use->getOwner());
    const MatmulTensor own = use->getOperandNumber() == 0 ? MatmulTensor::Lhs : MatmulTensor::Rhs;
    const auto smaller = isPlainMm(matmul) ? findSmaller(matmul, own) : std::nullopt;
    if (!smaller || !moves.try_emplace(matmul, *smaller).second)
      return false;
  }
  for (auto [matmul, smaller] : moves)
    applyFactor(rewriter, factor, cast<compute::MatmulOp>(matmul), smaller);
  return !moves.empty();
}

LogicalResult moveFactor(compute::MultiplyOp factor, PatternRewriter &rewriter) {
  const Value input = factor.getInput();
  const std::optional<double> number = realOf(factor.getFactor());
  // In float16, a sum without its factor could overflow.
  const bool hasRange = dtypeOf(input).isF32() || dtypeOf(input).isBF16();
  if (!number || !std::isnormal(static_cast<float>(*number)) || !hasRange || !isPlain(factor) ||
      input.getType() != factor.getResult(0).getType() ||
      !(moveIntoProducer(factor, rewriter) || moveIntoConsumers(factor, rewriter)))
    return failure();
  rewriter.replaceOp(factor, input);
  return success();
}

struct MoveFactorsPass : impl::MoveFactorsBase<MoveFactorsPass> {
  void runOnOperation() override {
    RewritePatternSet patterns(&getContext());
    addCallPattern<compute::MultiplyOp>(patterns, moveFactor);
    walkAndApplyPatterns(getOperation(), std::move(patterns));
  }
};

} // namespace
} // namespace fsdpc
