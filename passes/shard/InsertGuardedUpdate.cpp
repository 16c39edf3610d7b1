#include "passes/Passes.h"
#include "passes/analysis/Calls.h"

using namespace mlir;

namespace fsdpc {

#define GEN_PASS_DEF_INSERTGUARDEDUPDATE
#include "passes/Passes.h.inc"

namespace {

/// Inserts the arithmetic on numbers that comes before an optimizer step.
class GuardWriter {
public:
  explicit GuardWriter(fsdp::OptimizerStepOp step) : step(step), builder(step.getLoc(), step) {}

  void divide() {
    step.getScaleMutable().assign(inverseCount());
    fsdp::ReportOp::create(builder, call("aten.zeros_like", {step.getCount()}), "skipped");
  }

  void clipAndSkip() {
    const Value inverse = inverseCount();
    const Value squares = fsdp::GradientSquaresOp::create(builder, step.getType(), nullptr, inverse, nullptr);
    step.replaceAllUsesWith(squares);
    const Value guard = fsdp::ReadGuardOp::create(builder, compute::TensorType::get(builder.getF64Type(), {2}));

    // The addend is that of torch.nn.utils.clip_grad_norm_. A NaN norm spreads, as it does there.
    const Value maxNorm = element(guard, 0);
    const Value norm = call("aten.add.Tensor", {call("aten.sqrt", {squares}), real(1e-6)});
    const Value clip = call("aten.clamp_max", {call("aten.div.Tensor", {maxNorm, norm}), real(1)});
    step.getScaleMutable().assign(call("aten.mul.Tensor", {replaceIfZero(maxNorm, clip, 1), inverse}));

    // A number times 0 is 0 unless it is not finite. The first total is the loss's.
    Value residue = call("aten.mul.Tensor", {squares, real(0)});
    for (auto totals : step->getBlock()->getOps<fsdp::TotalsOp>())
      residue = call("aten.add.Tensor", {residue, element(totals, 0), real(0)});
    const Value skip = replaceIfZero(residue, element(guard, 1), 0);
    step.getSkipMutable().assign(skip);
    fsdp::ReportOp::create(builder, skip, "skipped");
  }

private:
  Attribute real(double value) { return builder.getF64FloatAttr(value); }

  Value call(StringRef callee, ArrayRef<CallArgument> arguments) {
    return createCall(builder, step.getLoc(), callee, arguments, step.getType()).getResult(0);
  }

  Value element(Value vector, int64_t index) {
    return compute::ViewOp::create(builder, step.getType(), vector,
                                   builder.getAttr<compute::SizeAttr>(builder.getAffineConstantExpr(index)))
        .getResult();
  }

  Value replaceIfZero(Value tested, Value value, double replacement) {
    auto isZero = createCall(builder, step.getLoc(), "aten.eq.Scalar", {tested, real(0)},
                             compute::TensorType::get(builder.getI1Type(), {}));
    return call("aten.masked_fill.Scalar", {value, isZero.getResult(0), real(replacement)});
  }

  /// The gradient of a batch without samples is 0.
  Value inverseCount() { return replaceIfZero(step.getCount(), call("aten.reciprocal", {step.getCount()}), 0); }

  fsdp::OptimizerStepOp step;
  ImplicitLocOpBuilder builder;
};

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
      for (auto step : update.getOps<fsdp::OptimizerStepOp>())
        GuardWriter(step).divide();
      for (auto step : copy.getOps<fsdp::OptimizerStepOp>())
        GuardWriter(step).clipAndSkip();
    }
  }
};

} // namespace
} // namespace fsdpc
