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
    const std::optional<fsdp::Precision> chosen = fsdp::choosePrecision(module, precision);
    if (!chosen)
      return emitError(nowhere) << "the precision must be fp32, bf16 or bf16-params, not '" << precision.getValue()
                                << "'";
    const std::pair<fsdp::Precision, bool> wanted(*chosen, evaluation);
    if (!fsdp::findFunction(module, "micro_batch", wanted)) {
      InFlightDiagnostic error = emitError(nowhere)
                                 << "the model was exported without a graph for "
                                 << (evaluation ? "evaluation" : "training") << " in " << fsdp::nameOf(*chosen);
      if (!evaluation)
        error << "; export it with precision=\"" << fsdp::nameOf(*chosen) << "\"";
      return error;
    }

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
