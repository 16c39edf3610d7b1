// Checks what functions hand to their caller, and take back from it.

#include "passes/analysis/Aliases.h"
#include "passes/analysis/Calls.h"
#include "passes/verify/Checks.h"

using namespace mlir;

namespace fsdpc {
namespace {

/// Whether a tensor is all of the storage that a call provides, be it through calls that have written into that.
bool fillsOwnStorage(Value tensor) {
  auto call = tensor.getDefiningOp<compute::CallOp>();
  if (!call)
    return false;
  const Value destination = call.getDestination(cast<OpResult>(tensor).getResultNumber());
  const Value earlier = destination ? findWholeResult(destination) : nullptr;
  return !destination || (earlier && fillsOwnStorage(earlier));
}

/// The caller gives each result memory of the result's size, and the call that provides its storage writes there.
LogicalResult verifyInPlace(fsdp::ReturnOp op) {
  DenseMap<Value, size_t> numbers;
  for (auto [number, result] : llvm::enumerate(op.getValues())) {
    if (!fillsOwnStorage(result))
      return op.emitOpError("result ") << number << " is not all of a call's own storage, so it needs a copy";
    if (auto [first, isNew] = numbers.try_emplace(getStorage(result), number); !isNew)
      return op.emitOpError("results ") << first->second << " and " << number << " share their storage";
  }
  return success();
}

LogicalResult verifySignatures(fsdp::FuncOp forward, fsdp::FuncOp backward) {
  SmallVector<Type> expected = {compute::getNumberType(forward.getContext())};
  llvm::append_range(expected, forward.getReturned().getTypes());
  if (forward.getBody()->getNumArguments() > 0)
    return forward.emitOpError("must take no arguments");
  if (!llvm::equal(expected, backward.getBody()->getArgumentTypes()) || !backward.getReturned().empty())
    return backward.emitOpError("must take f64[] and then the ")
           << expected.size() - 1 << " results of \"forward\", and return nothing";
  return success();
}

LogicalResult verifyCallSignatures(fsdp::FuncOp forward, fsdp::FuncOp backward) {
  auto ends = forward.getOps<fsdp::ReturnOp>();
  const ValueRange saved =
      ends.empty() ? ValueRange() : ValueRange(forward.getReturned()).drop_front((*ends.begin()).getNames().size());
  const TypeRange taken = backward.getBody()->getArgumentTypes();
  if (taken.size() <= saved.size() || !llvm::equal(taken.take_back(saved.size()), saved.getTypes()))
    return backward.emitOpError("must take gradients and then the ")
           << saved.size() << " results of \"call_forward\" that have no name";
  return success();
}

/// Any number of forwards may run before a backward, which may run twice or never.
LogicalResult verifyIndependent(fsdp::FuncOp forward, fsdp::FuncOp backward) {
  for (Operation &op : *forward.getBody())
    if (isa<fsdp::TallyOp, fsdp::GradientOp>(op))
      return op.emitOpError("adds to the step, but stands in \"forward\", which no backward need follow");
  const SymbolTable symbols(backward->getParentOp());
  for (Operation &op : *backward.getBody()) {
    auto read = dyn_cast<fsdp::ReadBufferOp>(op);
    if (isa<fsdp::ReadBatchOp, fsdp::ReadCountsOp, fsdp::WriteBufferOp>(op) ||
        (read && !symbols.lookup<fsdp::BufferOp>(read.getBuffer()).getConstant()))
      return op.emitOpError("stands in \"backward\", but another forward may have changed its tensor");
    auto call = dyn_cast<compute::CallOp>(op);
    for (const Value destination : call ? ValueRange(call.getDestinations()) : ValueRange())
      if (isa<BlockArgument>(getStorage(destination)))
        return op.emitOpError("overwrites a saved tensor, which a second backward would read");
  }
  return success();
}

} // namespace

LogicalResult verifyResults(ModuleOp module) {
  for (auto function : module.getOps<fsdp::FuncOp>()) {
    for (auto op : function.getOps<fsdp::ReturnOp>())
      if (failed(verifyInPlace(op)))
        return failure();
    if (function.getName() == fsdp::kCallBackward) {
      const fsdp::FuncOp forward = fsdp::findFunction(module, fsdp::kCallForward, function.getVariant());
      if (!forward)
        return function.emitOpError("needs a \"call_forward\"");
      if (failed(verifyCallSignatures(forward, function)) || failed(verifyIndependent(forward, function)))
        return failure();
    }
    if (function.getName() != fsdp::kForward && function.getName() != fsdp::kBackward)
      continue;
    const fsdp::FuncOp forward = fsdp::findFunction(module, fsdp::kForward, function.getVariant());
    const fsdp::FuncOp backward = fsdp::findFunction(module, fsdp::kBackward, function.getVariant());
    if (!forward || !backward)
      return function.emitOpError("needs both a \"forward\" and a \"backward\"");
    if (function == forward &&
        (failed(verifySignatures(forward, backward)) || failed(verifyIndependent(forward, backward))))
      return failure();
  }
  return success();
}

} // namespace fsdpc
