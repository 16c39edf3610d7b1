#include "passes/Passes.h"
#include "passes/Patterns.h"
#include "passes/analysis/Aliases.h"
#include "passes/analysis/Calls.h"

using namespace mlir;

namespace fsdpc {

#define GEN_PASS_DEF_ACCUMULATEINPLACE
#include "passes/Passes.h.inc"

namespace {

LogicalResult overwriteAddend(compute::AccumulateOp sum, PatternRewriter &rewriter) {
  const Value addend = sum.getAddend();
  const OpResult whole = findWholeResult(addend);
  if (!isPlain(sum) || !whole || addend.getType() != sum.getResult(0).getType() || getConsumers(whole).size() != 1)
    return failure();
  rewriter.modifyOpInPlace(sum, [&] { sum.setDestination(0, addend); });
  return success();
}

struct AccumulateInPlacePass : impl::AccumulateInPlaceBase<AccumulateInPlacePass> {
  void runOnOperation() override {
    RewritePatternSet patterns(&getContext());
    addCallPattern<compute::AccumulateOp>(patterns, overwriteAddend);
    walkAndApplyPatterns(getOperation(), std::move(patterns));
  }
};

} // namespace
} // namespace fsdpc
