#include "passes/Collectives.h"
#include "passes/Passes.h"
#include "passes/analysis/Layout.h"

using namespace mlir;

namespace fsdpc {

#define GEN_PASS_DEF_INSERTSTATEGATHERS
#include "passes/Passes.h.inc"

namespace {

constexpr StringLiteral kFunctionName = "gather_optimizer_state";

void handOut(OpBuilder &builder, fsdp::ParameterOp parameter, fsdp::State state, bool isSharded) {
  const Location loc = parameter.getLoc();
  const auto name = FlatSymbolRefAttr::get(parameter);
  const auto kind = fsdp::StateAttr::get(builder.getContext(), state);
  const Value whole = isSharded ? createStateGather(builder, loc, {name}, {kind}, parameter.getType()).getResult(0)
                                : Value(fsdp::ReadStateOp::create(builder, loc, parameter.getType(), kind, name));
  fsdp::EmitOp::create(builder, loc, whole, name, kind);
}

struct InsertStateGathersPass : impl::InsertStateGathersBase<InsertStateGathersPass> {
  void runOnOperation() override {
    ModuleOp module = getOperation();
    const Layout layout(module);
    if (failed(layout.verifyComplete())) {
      signalPassFailure();
      return;
    }
    if (llvm::any_of(module.getOps<fsdp::FuncOp>(),
                     [](fsdp::FuncOp function) { return function.getName() == kFunctionName; }))
      return;
    auto builder = OpBuilder::atBlockEnd(module.getBody());
    builder.createBlock(&fsdp::FuncOp::create(builder, module.getLoc(), kFunctionName, nullptr).getRegion());
    const bool isSharded = layout.getMesh().getShards() > 1;
    for (auto parameter : module.getOps<fsdp::ParameterOp>())
      if (parameter.getGroup() && parameter.getType().getElementType().isF32())
        for (const fsdp::State state : {fsdp::State::ExpAvg, fsdp::State::ExpAvgSq})
          handOut(builder, parameter, state, isSharded);
  }
};

} // namespace
} // namespace fsdpc
