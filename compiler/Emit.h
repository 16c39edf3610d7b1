#pragma once

#include "mlir/IR/BuiltinOps.h"
#include "llvm/Support/Error.h"

namespace fsdpc {

/// The level of x86-64 that `asked` names; for "native", the highest that this processor has.
llvm::Expected<std::string> chooseCpuArch(llvm::StringRef asked);

/// These take modules in the LLVM dialect. Objects are position-independent. `ptx` may be empty.
llvm::Expected<std::string> emitPrograms(llvm::ArrayRef<mlir::OwningOpRef<mlir::ModuleOp>> modules,
                                         llvm::StringRef ptx);
llvm::Expected<std::string> emitCpuKernels(mlir::ModuleOp kernels, llvm::StringRef cpuArch);
llvm::Expected<std::string> emitPtx(mlir::ModuleOp kernels);

} // namespace fsdpc
