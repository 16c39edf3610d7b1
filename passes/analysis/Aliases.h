#pragma once

#include "dialects/fsdp/Fsdp.h"

namespace fsdpc {

bool isView(mlir::Operation *op);

/// The tensor whose storage `tensor` lies in, through any views and destinations.
mlir::Value getStorage(mlir::Value tensor);

/// The uses of `tensor` and of its views by ops that are not views, in program order.
llvm::SmallVector<mlir::OpOperand *> getConsumers(mlir::Value tensor);

/// Makes `use`, which sees `from` through some views, see `to` through the same views.
void rebase(mlir::OpOperand &use, mlir::Value from, mlir::Value to);

/// Runs MLIR's dead-code elimination on the ops inside `parent`.
void eraseDeadOps(mlir::Operation *parent);

/// The wait of a collective, or null unless there is exactly one.
fsdp::WaitOp getWait(mlir::Operation *collective);

/// The segments whose stored weights are read up to this op: by the gather that it waits for, or by the op itself.
llvm::SmallVector<mlir::Attribute> findStoredReads(mlir::Operation *op);

} // namespace fsdpc
