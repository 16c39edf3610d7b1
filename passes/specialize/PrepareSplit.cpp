#include "passes/Builders.h"
#include "passes/Passes.h"
#include "passes/analysis/Calls.h"

using namespace mlir;

namespace fsdpc {

#define GEN_PASS_DEF_PREPARESPLIT
#include "passes/Passes.h.inc"

namespace {

void multiplySeed(compute::CallOp call, Value factor) {
  call->removeDiscardableAttr(kSeedAttribute);
  Value seed = call.getResult(0);
  OpBuilder builder(call.getContext());
  builder.setInsertionPointAfter(call);
  if (dtypeOf(factor) != dtypeOf(seed))
    factor = createCast(builder, call.getLoc(), factor, compute::TensorType::get(dtypeOf(seed), {})).getResult(0);
  auto product = createCall(builder, call.getLoc(), "aten.mul.Tensor", {seed, factor}, seed.getType());
  seed.replaceAllUsesExcept(product.getResult(0), product);
}

/// Moves the views and copies that yield `tensor` before the marker. Returns the op of backward that is neither, or
/// null.
Operation *moveToForward(Value tensor, fsdp::BackwardOp marker) {
  Operation *op = tensor.getDefiningOp();
  if (op == nullptr || op->isBeforeInBlock(marker))
    return nullptr;
  if (op == marker || (isa<compute::CallOp>(op) && compute::kindOf(op) != compute::Kind::Clone))
    return op;
  for (const Value operand : op->getOperands())
    if (Operation *obstacle = moveToForward(operand, marker))
      return obstacle;
  op->moveBefore(marker);
  return nullptr;
}

LogicalResult prepareSplit(fsdp::FuncOp function, fsdp::BackwardOp old) {
  OpBuilder builder(old);
  auto marker = fsdp::BackwardOp::create(builder, old.getLoc(), compute::getNumberType(old.getContext()));
  old.erase();

  bool hasSeed = false;
  for (auto call : llvm::to_vector(function.getOps<compute::CallOp>())) {
    if (!call->hasAttr(kSeedAttribute))
      continue;
    if (call.getNumResults() != 1 || call->isBeforeInBlock(marker))
      return call.emitOpError("is marked as the seed, so it must yield one tensor, in backward");
    multiplySeed(call, marker.getResult(0));
    hasSeed = true;
  }
  if (!hasSeed && !function.getOps<fsdp::GradientOp>().empty())
    return emitError(refusalLocation(function.getContext()),
                     "the step cannot be split, because the export does not mark the gradient that backward starts "
                     "from; export the model again");

  for (auto write : llvm::to_vector(function.getOps<fsdp::WriteBufferOp>()))
    if (Operation *obstacle = moveToForward(write.getValue(), marker))
      return emitError(obstacle->getLoc())
             << "the step cannot be split, because backward changes the buffer '" << write.getBuffer()
             << "'; keep its module out of activation checkpointing, and do not write it in a gradient's hook";
  return success();
}

struct PrepareSplitPass : impl::PrepareSplitBase<PrepareSplitPass> {
  void runOnOperation() override {
    for (auto function : getOperation().getOps<fsdp::FuncOp>())
      for (auto marker : llvm::to_vector(function.getOps<fsdp::BackwardOp>()))
        if (marker.getGradients().empty() && failed(prepareSplit(function, marker)))
          signalPassFailure();
  }
};

} // namespace
} // namespace fsdpc
