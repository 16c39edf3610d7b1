#include "passes/Passes.h"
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

void dropUnusedResults(compute::CallOp call, ArrayAttr mask) {
  OpBuilder builder(call);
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
    return;
  SmallVector<Attribute> arguments(call.getArguments().getValue());
  arguments.back() = builder.getBoolArrayAttr(narrowed);
  auto smaller = compute::CallOp::create(builder, call.getLoc(), ValueRange(kept).getTypes(), call.getCalleeAttr(),
                                         builder.getArrayAttr(arguments), call.getInputs(), {}, nullptr,
                                         call.getRandomKeyAttr(), nullptr);
  for (auto [before, after] : llvm::zip_equal(kept, smaller.getResults()))
    before.replaceAllUsesWith(after);
  call.erase();
}

struct PruneGradientsPass : impl::PruneGradientsBase<PruneGradientsPass> {
  void runOnOperation() override {
    const SymbolTable symbols(getOperation());
    for (auto function : getOperation().getOps<fsdp::FuncOp>()) {
      for (auto gradient : llvm::make_early_inc_range(function.getOps<fsdp::GradientOp>()))
        if (symbols.lookup<fsdp::ParameterOp>(gradient.getParameter()).getFrozen())
          gradient.erase();
      eraseDeadOps(function);
      for (auto call : llvm::make_early_inc_range(function.getOps<compute::CallOp>()))
        if (const ArrayAttr mask = findOutputMask(call))
          dropUnusedResults(call, mask);
    }
  }
};

} // namespace
} // namespace fsdpc
