#include "passes/optimize/Gradients.h"

#include "passes/analysis/Calls.h"

using namespace mlir;

namespace fsdpc {

void skipRoundings(fsdp::FuncOp function) {
  const auto findCast = [](Value tensor) {
    auto cast = findProducer<compute::CastOp>(tensor);
    return cast && hasOneConsumer(cast) && findWholeResult(cast.getInput()) ? cast : nullptr;
  };
  for (auto gradient : function.getOps<fsdp::GradientOp>()) {
    auto widening = findCast(gradient.getValue());
    auto rounding = widening ? findCast(widening.getInput()) : nullptr;
    if (!rounding || !dtypeOf(widening.getInput()).isBF16() ||
        dtypeOf(rounding.getInput()) != dtypeOf(gradient.getValue()))
      continue;
    OpBuilder builder(gradient);
    gradient.getValueMutable().set(
        createView(builder, findWholeResult(rounding.getInput()), gradient.getValue().getType()));
  }
  eraseDeadOps(function);
}

void sinkAfter(Operation *op, Operation *place) {
  op->moveAfter(place);
  for (Operation *user : llvm::to_vector(op->getUsers()))
    if (user->isBeforeInBlock(op))
      sinkAfter(user, op);
}

bool computesOnlyGradient(Operation *op) {
  return isa<compute::MatmulOp>(op) && llvm::all_of(getConsumers(op->getResult(0)), [](OpOperand *use) {
           return isa<fsdp::GradientOp>(use->getOwner());
         });
}

} // namespace fsdpc
