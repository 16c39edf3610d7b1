#include "passes/Builders.h"
#include "passes/Passes.h"
#include "passes/analysis/Layout.h"

using namespace mlir;

namespace fsdpc {

#define GEN_PASS_DEF_INSERTSTATEGATHERS
#include "passes/Passes.h.inc"

namespace {

constexpr StringLiteral kFunctionName = "gather_optimizer_state";

/// All that the parameter may come to have.
SmallVector<fsdp::State> statesOf(fsdp::ParameterOp parameter, ArrayRef<fsdp::Group> groups) {
  const uint64_t group = parameter.getGroup().value_or(groups.size());
  if (!parameter.getGroup() || !isa<FloatType>(parameter.getType().getElementType()))
    return {};
  SmallVector<fsdp::State> states = {fsdp::State::ExpAvg, fsdp::State::ExpAvgSq};
  if (group < groups.size() &&
      llvm::is_contained({fsdp::Algorithm::Sgd, fsdp::Algorithm::Muon}, groups[group].algorithm))
    states = {fsdp::State::MomentumBuffer};
  if (fsdp::getGradientType(parameter.getType()) != parameter.getType())
    states.push_back(fsdp::State::Master);
  return states;
}

void handOut(OpBuilder &builder, fsdp::ParameterOp parameter, fsdp::State state, bool isSharded) {
  const Location loc = parameter.getLoc();
  const auto name = FlatSymbolRefAttr::get(parameter);
  const auto kind = fsdp::StateAttr::get(builder.getContext(), state);
  const Type type = fsdp::getGradientType(parameter.getType());
  const Value whole = isSharded ? createStateGather(builder, loc, {name}, {kind}, type).getResult(0)
                                : Value(fsdp::ReadStateOp::create(builder, loc, type, kind, name));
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
    if (llvm::any_of(module.getOps<fsdp::FuncOp>(), [](fsdp::FuncOp function) {
          return function.getName() == kFunctionName || function.getEvaluation();
        }))
      return;
    auto builder = OpBuilder::atBlockEnd(module.getBody());
    builder.createBlock(
        &fsdp::FuncOp::create(builder, module.getLoc(), kFunctionName, fsdp::Precision::Fp32, false, nullptr)
             .getRegion());
    const bool isSharded = layout.getMesh().getShards() > 1;
    const SmallVector<fsdp::Group> groups = fsdp::getGroups(module);
    for (auto parameter : module.getOps<fsdp::ParameterOp>())
      for (const fsdp::State state : statesOf(parameter, groups))
        handOut(builder, parameter, state, isSharded);
  }
};

} // namespace
} // namespace fsdpc
