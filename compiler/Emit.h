#pragma once

#include "mlir/IR/BuiltinOps.h"
#include "llvm/Support/Error.h"

namespace fsdpc {

/// Writes a module in the LLVM dialect as a position-independent object file.
llvm::Error emitObject(mlir::ModuleOp module, llvm::raw_pwrite_stream &object);

} // namespace fsdpc
