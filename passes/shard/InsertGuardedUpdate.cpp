#include "passes/Passes.h"

using namespace mlir;

namespace fsdpc {

#define GEN_PASS_DEF_INSERTGUARDEDUPDATE
#include "passes/Passes.h.inc"

namespace {

void guard(fsdp::OptimizerStepOp step) {
  OpBuilder builder(step);
  for (auto totals : step->getBlock()->getOps<fsdp::TotalsOp>())
    fsdp::ReportOp::create(builder, step.getLoc(),
                           compute::ViewOp::create(builder, step.getLoc(), step.getType(), totals, nullptr),
                           "guard/loss");
  const Value squares =
      fsdp::GradientSquaresOp::create(builder, step.getLoc(), step.getType(), nullptr, step.getCount(), nullptr);
  step.replaceAllUsesWith(squares);
  step.getGuardMutable().assign(squares);
}

struct InsertGuardedUpdatePass : impl::InsertGuardedUpdateBase<InsertGuardedUpdatePass> {
  void runOnOperation() override {
    ModuleOp module = getOperation();
    for (auto update : llvm::to_vector(module.getOps<fsdp::FuncOp>())) {
      if (update.getName() != "update" || update.getOps<fsdp::OptimizerStepOp>().empty() ||
          fsdp::findFunction(module, "guarded_update", update.getVariant()))
        continue;
      OpBuilder builder(&getContext());
      builder.setInsertionPointAfter(update);
      auto copy = cast<fsdp::FuncOp>(builder.clone(*update));
      copy.setName("guarded_update");
      for (auto step : copy.getOps<fsdp::OptimizerStepOp>())
        guard(step);
    }
  }
};

} // namespace
} // namespace fsdpc
