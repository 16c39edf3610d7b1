#include "passes/Passes.h"

using namespace mlir;

namespace fsdpc {

#define GEN_PASS_DEF_SELECTVARIANT
#include "passes/Passes.h.inc"

namespace {

struct SelectVariantPass : impl::SelectVariantBase<SelectVariantPass> {
  using Base::Base;

  LogicalResult select() {
    ModuleOp module = getOperation();
    const Location nowhere = UnknownLoc::get(&getContext());
    if (!precision.empty() && precision != "fp32" && precision != "bf16")
      return emitError(nowhere) << "the precision must be fp32 or bf16, not '" << precision.getValue() << "'";
    const bool isBf16 = precision.empty() ? fsdp::defaultsToBf16(module) : precision == "bf16";
    const std::pair<bool, bool> wanted(isBf16, evaluation);
    if (!fsdp::findFunction(module, "micro_batch", wanted))
      return emitError(nowhere) << "the model was exported without a graph for "
                                << (evaluation ? "evaluation" : "training") << " in " << (isBf16 ? "bf16" : "fp32");

    for (auto function : llvm::make_early_inc_range(module.getOps<fsdp::FuncOp>()))
      if (function.getName().starts_with("gather_") ? wanted.second : function.getVariant() != wanted)
        function.erase();
    return success();
  }

  void runOnOperation() override {
    if (failed(select()))
      signalPassFailure();
  }
};

} // namespace
} // namespace fsdpc
