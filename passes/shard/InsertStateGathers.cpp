#include "passes/Builders.h"
#include "passes/Passes.h"
#include "passes/analysis/Rules.h"

using namespace mlir;

namespace fsdpc {

#define GEN_PASS_DEF_INSERTSTATEGATHERS
#include "passes/Passes.h.inc"

namespace {

constexpr StringLiteral kFunctionName = "gather_optimizer_state";

void handOut(OpBuilder &builder, fsdp::StateOp state) {
  const Location loc = state.getLoc();
  const auto name = FlatSymbolRefAttr::get(state);
  const Value whole =
      state.getSplit() ? createStateGather(builder, loc, {name}, state.getType()).getResult(0)
                       : Value(fsdp::ReadOp::create(builder, loc, state.getType(), fsdp::Slot::State, name.getValue()));
  fsdp::EmitOp::create(builder, loc, whole, name);
}

struct InsertStateGathersPass : impl::InsertStateGathersBase<InsertStateGathersPass> {
  void runOnOperation() override {
    ModuleOp module = getOperation();
    const Layout layout(module);
    if (failed(layout.verifyComplete()) || failed(verifyRulesComplete(module, layout))) {
      signalPassFailure();
      return;
    }
    if (llvm::any_of(module.getOps<fsdp::FuncOp>(), [](fsdp::FuncOp function) {
          return function.getName() == kFunctionName || function.getEvaluation();
        }))
      return;
    auto builder = OpBuilder::atBlockEnd(module.getBody());
    builder.createBlock(
        &fsdp::FuncOp::create(builder, module.getLoc(), kFunctionName, fsdp::Precision::Fp32, false, nullptr)
             .getRegion());
    for (auto state : module.getOps<fsdp::StateOp>())
      if (!state.getOnHost())
        handOut(builder, state);
  }
};

} // namespace
} // namespace fsdpc
