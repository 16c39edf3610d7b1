#pragma once

// Lets a generated kernel write a result over one of its inputs.

#include "dialects/compute/Compute.h"
#include "mlir/IR/BuiltinOps.h"
#include "mlir/IR/SymbolTable.h"

namespace fsdpc {

/// Marks a kernel whose results may lie where `mayOverwrite` allows.
inline constexpr llvm::StringLiteral kInPlaceAttribute = "fsdp.in_place";

/// Whether a result of a call of a kernel may start where `storage` does, which is no view. That holds if the kernel
/// reads each element of the storage only to compute the result's element in that place, or its row.
/// The call then needs `markOverwrites`.
bool mayOverwrite(compute::CallOp kernelCall, unsigned result, mlir::Value storage, mlir::SymbolTable &kernels);

/// Has the call name a variant of its kernel that does not rely on its results lying apart from its inputs.
void markOverwrites(compute::CallOp kernelCall, mlir::SymbolTable &kernels);

/// Erases the kernels that neither a call nor an `fsdp.map` names.
void eraseUnusedKernels(mlir::ModuleOp program);

} // namespace fsdpc
