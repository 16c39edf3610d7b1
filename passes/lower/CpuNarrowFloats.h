#pragma once

// Conversions between f32 and the floats of 16 bits, in integer ops that every processor has for vectors.
// A value is a scalar or a vector, and `dtype` is bf16 or f16, whose elements are held as i16.

#include "mlir/IR/Builders.h"

namespace fsdpc {

mlir::Value emitWidening(mlir::ImplicitLocOpBuilder &builder, mlir::Value bits, mlir::Type dtype);
/// It rounds to the nearest value, and a tie to the even one.
mlir::Value emitNarrowing(mlir::ImplicitLocOpBuilder &builder, mlir::Value real, mlir::Type dtype);

} // namespace fsdpc
