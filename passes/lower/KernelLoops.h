#pragma once

#include "mlir/IR/Operation.h"

namespace fsdpc {

/// Each puts an `llvm.func` of `scf` loops beside a kernel's `func.func`, which must have the form that
/// fuse-kernels gives it for that target. fsdpc/program_abi.h has their arguments.
mlir::LogicalResult buildCpuLoops(mlir::Operation *kernel);
mlir::LogicalResult buildGpuLoops(mlir::Operation *kernel);

/// The same for a kernel that fuse-updates wrote. fsdpc/update_abi.h has their arguments.
mlir::LogicalResult buildCpuUpdate(mlir::Operation *kernel);
mlir::LogicalResult buildGpuUpdate(mlir::Operation *kernel);
/// The same for a kernel that quantize-frozen wrote.
mlir::LogicalResult buildDequantization(mlir::Operation *kernel, bool isGpu);

} // namespace fsdpc
