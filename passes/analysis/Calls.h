#pragma once

// These functions serve passes that look for patterns of calls, and replace them.

#include "dialects/compute/NamedCalls.h"
#include "dialects/fsdp/Fsdp.h"
#include "passes/analysis/Aliases.h"

namespace fsdpc {

using compute::argumentOf;
using compute::CallArgument;
using compute::createCall;
using compute::dimOf;
using compute::integerOf;
using compute::realOf;
using compute::tensorOf;

inline mlir::Type dtypeOf(mlir::Value tensor) { return compute::typeOf(tensor).getElementType(); }
/// Whether a call has neither destinations nor a place in the arena yet, draws no random numbers, binds no dimension,
/// and needs no condition.
bool isPlain(compute::CallOp call);

/// If `tensor` is all of a call's result, both in row-major order, that result; or null.
mlir::OpResult findWholeResult(mlir::Value tensor);

/// The plain call of this class whose first result `tensor` is all of, both in row-major order; or null.
template <typename Call> Call findProducer(mlir::Value tensor) {
  const mlir::OpResult result = findWholeResult(tensor);
  auto call = result && result.getResultNumber() == 0 ? mlir::dyn_cast<Call>(result.getOwner()) : nullptr;
  return call && isPlain(call) ? call : nullptr;
}

/// The only op that reads `tensor` or a view of it, if that is a plain call of this class; or null.
template <typename Call> Call findOnlyConsumer(mlir::Value tensor) {
  const llvm::SmallVector<mlir::OpOperand *> uses = getConsumers(tensor);
  auto call = uses.size() == 1 ? mlir::dyn_cast<Call>(uses[0]->getOwner()) : nullptr;
  return call && isPlain(call) ? call : nullptr;
}

/// Whether a call's first result and all views of it are read just once.
inline bool hasOneConsumer(compute::CallOp call) { return getConsumers(call.getResult(0)).size() == 1; }

/// A view of `tensor` with this type, or `tensor` itself if it has the type already.
mlir::Value createView(mlir::OpBuilder &builder, mlir::Value tensor, mlir::Type type);

/// Whether a call stands for a collective on activations, which all ranks must issue in each micro-batch.
bool isCollectiveCall(compute::CallOp call);

} // namespace fsdpc
