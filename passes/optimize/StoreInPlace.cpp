#include "passes/Passes.h"
#include "passes/analysis/Aliases.h"
#include "passes/analysis/Calls.h"
#include "passes/kernels/Overwrite.h"

using namespace mlir;

namespace fsdpc {

#define GEN_PASS_DEF_STOREINPLACE
#include "passes/Passes.h.inc"

namespace {

/// Has the call that computes a stored value write it to its target, if it can. `kernels` is null if there are none.
bool tryInPlace(fsdp::StoreOp store, SymbolTable *kernels, llvm::SetVector<Operation *> &overwriting) {
  const Value target = store.getTarget();
  const OpResult result = findWholeResult(store.getValue());
  auto call = result ? cast<compute::CallOp>(result.getOwner()) : nullptr;
  if (!call || call.getDestination(result.getResultNumber()))
    return false;
  bool isRead = false;
  for (OpOperand *use : getConsumers(target)) {
    if (use->getOwner() != store && call->isBeforeInBlock(use->getOwner()))
      return false;
    isRead |= use->getOwner() == call;
  }
  if (isRead && (call.getCallee() != kKernelCallee || kernels == nullptr ||
                 !mayOverwrite(call, result.getResultNumber(), target, *kernels)))
    return false;
  if (isRead)
    overwriting.insert(call);
  OpBuilder builder(call);
  call.setDestination(result.getResultNumber(), createView(builder, target, result.getType()));
  return true;
}

struct StoreInPlacePass : impl::StoreInPlaceBase<StoreInPlacePass> {
  void runOnOperation() override {
    std::optional<SymbolTable> kernels;
    if (const ModuleOp nested = findKernels(getOperation()))
      kernels.emplace(nested);
    llvm::SetVector<Operation *> overwriting;
    for (auto function : getOperation().getOps<fsdp::FuncOp>()) {
      for (auto store : llvm::to_vector(function.getOps<fsdp::StoreOp>())) {
        OpBuilder builder(store);
        if (!tryInPlace(store, kernels ? &*kernels : nullptr, overwriting))
          compute::CallOp::create(builder, store.getLoc(), "aten.clone", store.getValue(), store.getTarget().getType())
              .setDestination(0, store.getTarget());
        store.erase();
      }
    }
    if (!kernels || overwriting.empty())
      return;
    for (Operation *call : overwriting)
      markOverwrites(cast<compute::CallOp>(call), *kernels);
    eraseUnusedKernels(getOperation());
  }
};

} // namespace
} // namespace fsdpc
