#include "passes/Builders.h"
#include "passes/Passes.h"
#include "passes/analysis/Aliases.h"

using namespace mlir;

namespace fsdpc {

#define GEN_PASS_DEF_ROUNDWEIGHTS
#include "passes/Passes.h.inc"

namespace {

/// What `tensor` shows of a parameter, seen in `rounded` through the same views.
Value sameViewOf(OpBuilder &builder, Value tensor, Value rounded) {
  auto view = tensor.getDefiningOp<compute::ViewOp>();
  if (!view)
    return rounded;
  const Value source = sameViewOf(builder, view.getSource(), rounded);
  return compute::ViewOp::create(builder, view.getLoc(), view.getType().withElementType(builder.getBF16Type()), source,
                                 view.getOffsetAttr())
      .getResult();
}

/// Whether every view between `tensor` and its parameter counts in the parameter's own elements.
bool keepsDtype(Value tensor) {
  auto view = tensor.getDefiningOp<compute::ViewOp>();
  return compute::typeOf(tensor).getElementType().isF32() && (!view || keepsDtype(view.getSource()));
}

void roundUse(OpOperand &use, fsdp::ReadParameterOp read, Value rounded) {
  OpBuilder builder(use.getOwner());
  const Location loc = use.getOwner()->getLoc();
  if (!keepsDtype(use.get())) {
    rebase(use, read, createCast(builder, loc, rounded, read.getType()).getResult(0));
    return;
  }
  const Value view = sameViewOf(builder, use.get(), rounded);
  auto cast = dyn_cast<compute::CastOp>(use.getOwner());
  if (!cast || !cast.getDestinations().empty())
    use.set(createCast(builder, loc, view, compute::typeOf(use.get()).asRowMajor()).getResult(0));
  else if (cast.getResult(0).getType() == view.getType())
    cast.getResult(0).replaceAllUsesWith(view);
  else
    use.set(view);
}

struct RoundWeightsPass : impl::RoundWeightsBase<RoundWeightsPass> {
  void runOnOperation() override {
    const SymbolTable symbols(getOperation());
    for (auto function : llvm::make_filter_range(getOperation().getOps<fsdp::FuncOp>(), [](fsdp::FuncOp each) {
           return each.getPrecision() == fsdp::Precision::Bf16;
         })) {
      for (auto read : llvm::to_vector(function.getOps<fsdp::ReadParameterOp>())) {
        if (!read.getType().getElementType().isF32() ||
            !symbols.lookup<fsdp::ParameterOp>(read.getParameter()).isRoundedIn(fsdp::Precision::Bf16))
          continue;
        OpBuilder builder(read);
        const Value rounded = fsdp::ReadParameterOp::create(
            builder, read.getLoc(), read.getType().withElementType(builder.getBF16Type()), read.getParameterAttr());
        for (OpOperand *use : getConsumers(read))
          roundUse(*use, read, rounded);
      }
      eraseDeadOps(function);
    }
  }
};

} // namespace
} // namespace fsdpc
