#pragma once

#include "dialects/fsdp/Fsdp.h"

namespace fsdpc {

bool isView(mlir::Operation *op);

/// The tensor that `tensor` sees through any views. The op that yields it is the last to have written it.
mlir::Value skipViews(mlir::Value tensor);

/// The tensor whose storage `tensor` lies in, through any views and destinations.
mlir::Value getStorage(mlir::Value tensor);

/// The uses of `tensor` and of its views by ops that are not views, in program order.
llvm::SmallVector<mlir::OpOperand *> getConsumers(mlir::Value tensor);

/// `to`, through copies of the views by which `tensor` sees `from`.
mlir::Value cloneViews(mlir::OpBuilder &builder, mlir::Value tensor, mlir::Value from, mlir::Value to);

/// Makes `use`, which sees `from` through some views, see `to` through the same views.
void rebase(mlir::OpOperand &use, mlir::Value from, mlir::Value to);

/// Runs MLIR's dead-code elimination on the ops inside `parent`.
void eraseDeadOps(mlir::Operation *parent);

/// The part of the sharded state that `tensor` lies in, if any.
std::optional<fsdp::Stored> findStored(mlir::Value tensor);

/// Whether an op may change the tensor that it takes here. It is true of an op that does not state its effects.
bool mayWrite(mlir::OpOperand &use);

/// The asynchronous ops that come `after` one another, and among which `op` is. They share one wait.
llvm::SmallVector<fsdp::Asynchronous> getChain(fsdp::Asynchronous op);

/// The wait for an asynchronous op, perhaps by way of those that come after it. It is null unless there is exactly one.
fsdp::WaitOp getWait(mlir::Operation *op);

/// The asynchronous ops that an op waits for, which are none unless it is a wait.
llvm::SmallVector<fsdp::Asynchronous> getAwaited(mlir::Operation *op);

/// The segments whose stored weights are read up to this op: by the ops that it waits for, or by the op itself.
llvm::SmallVector<mlir::Attribute> findStoredReads(mlir::Operation *op);

} // namespace fsdpc
