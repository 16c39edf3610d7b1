#include "passes/analysis/Aliases.h"

#include "mlir/IR/PatternMatch.h"
#include "mlir/Transforms/RegionUtils.h"

using namespace mlir;

namespace fsdpc {
namespace {

/// The op that takes an asynchronous op's pending value, or null unless there is exactly one.
Operation *getOnlyUser(Operation *op) { return op->hasOneUse() ? *op->user_begin() : nullptr; }

} // namespace

bool isView(Operation *op) { return op != nullptr && op->hasTrait<trait::View>(); }

Value skipViews(Value tensor) {
  while (isView(tensor.getDefiningOp()))
    tensor = tensor.getDefiningOp()->getOperand(0);
  return tensor;
}

Value getStorage(Value tensor) {
  tensor = skipViews(tensor);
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

std::optional<fsdp::Stored> findStored(Value tensor) {
  auto address = getStorage(tensor).getDefiningOp<fsdp::Address>();
  return address ? address.getStored() : std::nullopt;
}

bool mayWrite(OpOperand &use) {
  auto op = dyn_cast<MemoryEffectOpInterface>(use.getOwner());
  if (!op)
    return true;
  SmallVector<MemoryEffects::EffectInstance> effects;
  op.getEffects(effects);
  return llvm::any_of(effects, [&](const MemoryEffects::EffectInstance &effect) {
    return effect.getEffectValue<OpOperand *>() == &use && isa<MemoryEffects::Write>(effect.getEffect());
  });
}

SmallVector<Attribute> findStoredReads(Operation *op) {
  SmallVector<Attribute> segments;
  const auto addOperands = [&](Operation *reader) {
    for (const Value operand : reader->getOperands())
      if (const std::optional<fsdp::Stored> stored = findStored(operand); stored && stored->isWeights())
        segments.push_back(stored->tensor);
  };
  llvm::for_each(getAwaited(op), addOperands);
  if (!isView(op) && !isa<fsdp::Asynchronous>(op))
    addOperands(op);
  return segments;
}

Value cloneViews(OpBuilder &builder, Value tensor, Value from, Value to) {
  if (tensor == from)
    return to;
  Operation *view = tensor.getDefiningOp();
  const Value source = cloneViews(builder, view->getOperand(0), from, to);
  Operation *clone = builder.clone(*view);
  clone->setOperand(0, source);
  return clone->getResult(0);
}

void rebase(OpOperand &use, Value from, Value to) {
  OpBuilder builder(use.getOwner());
  use.set(cloneViews(builder, use.get(), from, to));
}

void eraseDeadOps(Operation *parent) {
  IRRewriter rewriter(parent->getContext());
  (void)runRegionDCE(rewriter, parent->getRegions());
}

SmallVector<fsdp::Asynchronous> getChain(fsdp::Asynchronous op) {
  while (op.getAfter())
    op = op.getAfter().getDefiningOp<fsdp::Asynchronous>();
  SmallVector<fsdp::Asynchronous> chain;
  for (; op; op = dyn_cast_if_present<fsdp::Asynchronous>(getOnlyUser(op)))
    chain.push_back(op);
  return chain;
}

fsdp::WaitOp getWait(Operation *op) {
  while (isa_and_present<fsdp::Asynchronous>(op))
    op = getOnlyUser(op);
  return dyn_cast_if_present<fsdp::WaitOp>(op);
}

SmallVector<fsdp::Asynchronous> getAwaited(Operation *op) {
  auto wait = dyn_cast<fsdp::WaitOp>(op);
  auto last = wait ? wait.getPending().getDefiningOp<fsdp::Asynchronous>() : nullptr;
  return last ? getChain(last) : SmallVector<fsdp::Asynchronous>();
}

} // namespace fsdpc
