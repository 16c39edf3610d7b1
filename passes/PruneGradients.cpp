#include "passes/Passes.h"
#include "passes/analysis/Aliases.h"

using namespace mlir;

namespace fsdpc {

#define GEN_PASS_DEF_PRUNEGRADIENTS
#include "passes/Passes.h.inc"

namespace {

struct PruneGradientsPass : impl::PruneGradientsBase<PruneGradientsPass> {
  void runOnOperation() override {
    const SymbolTable symbols(getOperation());
    for (auto function : getOperation().getOps<fsdp::FuncOp>()) {
      for (auto gradient : llvm::make_early_inc_range(function.getOps<fsdp::GradientOp>()))
        if (symbols.lookup<fsdp::ParameterOp>(gradient.getParameter()).getFrozen())
          gradient.erase();
      eraseDeadOps(function);
    }
  }
};

} // namespace
} // namespace fsdpc
