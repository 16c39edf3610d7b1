#pragma once

// The module of a program's generated kernels, in which equal kernels exist once.

#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/IR/SymbolTable.h"

namespace fsdpc {

/// The name of a kernel that is not in the module yet.
inline constexpr llvm::StringLiteral kUnnamedKernel = "kernel";

/// Names the kernel `prefix` and a digest of its contents, and adds it unless an equal one is there.
mlir::StringAttr addKernel(mlir::OwningOpRef<mlir::func::FuncOp> kernel, const llvm::Twine &prefix,
                           mlir::SymbolTable &kernels);

} // namespace fsdpc
