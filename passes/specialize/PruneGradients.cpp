#include "passes/Passes.h"
#include "passes/Patterns.h"
#include "passes/analysis/Aliases.h"

using namespace mlir;

namespace fsdpc {

#define GEN_PASS_DEF_PRUNEGRADIENTS
#include "passes/Passes.h.inc"

namespace {

/// ATen's backward operators end in a list of Booleans that says which results to compute.
ArrayAttr findOutputMask(compute::CallOp call) {
  auto mask = call.getArguments().empty() ? ArrayAttr() : dyn_cast<ArrayAttr>(call.getArguments().getValue().back());
  const Attribute wanted = BoolAttr::get(call.getContext(), true);
  const bool isMask = mask && call.getCallee().ends_with("_backward") && llvm::all_of(mask, llvm::IsaPred<BoolAttr>) &&
                      std::cmp_equal(llvm::count(mask, wanted), call.getNumResults());
  return isMask && call.getDestinations().empty() && !call.getOffsets() ? mask : ArrayAttr();
}

LogicalResult dropUnusedResults(compute::CallOp call, PatternRewriter &rewriter) {
  const ArrayAttr mask = findOutputMask(call);
  if (!mask)
    return failure();
  SmallVector<bool> narrowed;
  SmallVector<Value> kept;
  unsigned next = 0;
  for (const bool wanted : mask.getAsValueRange<BoolAttr>()) {
    const Value result = wanted ? call.getResult(next++) : Value();
    narrowed.push_back(result && !result.use_empty());
    if (narrowed.back())
      kept.push_back(result);
  }
  if (kept.size() == call.getNumResults())
    return failure();
  auto smaller = compute::CallOp::create(rewriter, call.getLoc(), ValueRange(kept).getTypes(), call.getCallee(),
                                         call.getArguments(), call.getInputs());
  smaller.setRandomKeyAttr(call.getRandomKeyAttr());
  smaller.setConditionAttr(call.getConditionAttr());
  compute::setArgument(smaller, call.getArguments().size() - 1, rewriter.getBoolArrayAttr(narrowed));
  rewriter.replaceAllUsesWith(kept, smaller.getResults());
  rewriter.eraseOp(call);
  return success();
}

struct PruneGradientsPass : impl::PruneGradientsBase<PruneGradientsPass> {
  void runOnOperation() override {
    const SymbolTable symbols(getOperation());
    RewritePatternSet patterns(&getContext());
    patterns.add(dropUnusedResults);
    const FrozenRewritePatternSet frozen(std::move(patterns));
    for (auto function : getOperation().getOps<fsdp::FuncOp>()) {
      for (auto gradient : llvm::make_early_inc_range(function.getOps<fsdp::GradientOp>()))
        if (symbols.lookup<fsdp::ParameterOp>(gradient.getParameter()).getFrozen())
          gradient.erase();
      eraseDeadOps(function);
      walkAndApplyPatterns(function, frozen);
    }
  }
};

} // namespace
} // namespace fsdpc
