#pragma once

#include "mlir/IR/BuiltinOps.h"
#include "llvm/Support/Error.h"

namespace fsdpc {

/// Writes modules in the LLVM dialect as one position-independent object file.
llvm::Error emitObject(llvm::ArrayRef<mlir::OwningOpRef<mlir::ModuleOp>> modules, llvm::raw_pwrite_stream &object);

} // namespace fsdpc
