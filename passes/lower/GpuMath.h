#pragma once

#include "mlir/IR/Builders.h"

namespace fsdpc {

/// Computes an op's result, an f32 or a vector of them, with the GPU's special function units.
/// Returns null for an op that they do not serve.
mlir::Value emitWithGpuMath(mlir::ImplicitLocOpBuilder &builder, mlir::Operation *op);

} // namespace fsdpc
