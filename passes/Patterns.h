#pragma once

#include "dialects/compute/NamedCalls.h"

#include "mlir/IR/PatternMatch.h"
#include "mlir/Transforms/WalkPatternRewriteDriver.h"

namespace fsdpc {

/// Adds a pattern that hands each call of the class `Call` to `rewrite`, a function of (Call, PatternRewriter &).
///
/// Apply such patterns with `walkAndApplyPatterns`, which visits each op once and in order. The greedy driver would
/// also fold and move ops, and the order of a step's calls decides its memory.
template <typename Call, typename Rewrite> void addCallPattern(mlir::RewritePatternSet &patterns, Rewrite rewrite) {
  struct CallPattern : mlir::OpRewritePattern<compute::CallOp> {
    CallPattern(mlir::MLIRContext *context, Rewrite rewrite) : OpRewritePattern(context), rewrite(rewrite) {}

    mlir::LogicalResult matchAndRewrite(compute::CallOp op, mlir::PatternRewriter &rewriter) const override {
      auto call = mlir::dyn_cast<Call>(op.getOperation());
      return call ? rewrite(call, rewriter) : mlir::failure();
    }

    Rewrite rewrite;
  };
  patterns.add(std::make_unique<CallPattern>(patterns.getContext(), rewrite));
}

} // namespace fsdpc
