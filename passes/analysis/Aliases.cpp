#include "passes/analysis/Aliases.h"

#include "mlir/IR/PatternMatch.h"
#include "mlir/Transforms/RegionUtils.h"

using namespace mlir;

namespace fsdpc {
namespace {

Value cloneViews(OpBuilder &builder, Value tensor, Value from, Value to) {
  if (tensor == from)
    return to;
  Operation *view = tensor.getDefiningOp();
  const Value source = cloneViews(builder, view->getOperand(0), from, to);
  Operation *clone = builder.clone(*view);
  clone->setOperand(0, source);
  return clone->getResult(0);
}

} // namespace

bool isView(Operation *op) { return isa_and_present<compute::ViewOp, fsdp::ParameterViewOp>(op); }

Value getStorage(Value tensor) {
  if (isView(tensor.getDefiningOp()))
    return getStorage(tensor.getDefiningOp()->getOperand(0));
  auto call = tensor.getDefiningOp<compute::CallOp>();
  const Value destination = call ? call.getDestination(cast<OpResult>(tensor).getResultNumber()) : Value();
  return destination ? getStorage(destination) : tensor;
}

SmallVector<OpOperand *> getConsumers(Value tensor) {
  SmallVector<OpOperand *> consumers;
  Block *body = tensor.getParentBlock();
  for (SmallVector<Value> pending = {tensor}; !pending.empty();) {
    for (OpOperand &use : pending.pop_back_val().getUses()) {
      if (isView(use.getOwner()))
        pending.push_back(use.getOwner()->getResult(0));
      else
        consumers.push_back(&use);
    }
  }
  llvm::stable_sort(consumers, [&](OpOperand *a, OpOperand *b) {
    return body->findAncestorOpInBlock(*a->getOwner())->isBeforeInBlock(body->findAncestorOpInBlock(*b->getOwner()));
  });
  return consumers;
}

SmallVector<Attribute> findStoredReads(Operation *op) {
  SmallVector<Attribute> segments;
  for (const Value whole : isa<fsdp::WaitOp>(op) ? ValueRange(op->getResults()) : ValueRange())
    if (const FlatSymbolRefAttr segment = fsdp::getSegmentOf(whole))
      segments.push_back(segment);
  for (const Value operand : isView(op) ? ValueRange() : ValueRange(op->getOperands()))
    if (auto resident = getStorage(operand).getDefiningOp<fsdp::ResidentOp>())
      segments.push_back(resident.getSegmentAttr());
  return segments;
}

void rebase(OpOperand &use, Value from, Value to) {
  OpBuilder builder(use.getOwner());
  use.set(cloneViews(builder, use.get(), from, to));
}

void eraseDeadOps(Operation *parent) {
  IRRewriter rewriter(parent->getContext());
  (void)runRegionDCE(rewriter, parent->getRegions());
}

fsdp::WaitOp getWait(Operation *collective) {
  const Value pending = collective->getResult(0);
  return pending.hasOneUse() ? dyn_cast<fsdp::WaitOp>(*pending.user_begin()) : fsdp::WaitOp();
}

} // namespace fsdpc
