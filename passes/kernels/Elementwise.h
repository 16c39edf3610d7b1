#pragma once

// What ATen's elementwise operators do to one element, as `arith` and `math` ops.

#include "dialects/compute/Compute.h"

namespace fsdpc {

/// Whether `emitElementwise` knows the call, with these arguments and dtypes.
bool isElementwise(compute::CallOp call);
/// Whether it is one of those that write a constant, and so read none of their inputs.
bool isFill(compute::CallOp call);
/// Whether kernels can hold a dtype.
bool isKernelDtype(mlir::Type dtype);
/// The type of an element in a kernel. The integers of `arith` have no sign, so ui8 is i8 there.
mlir::Type kernelTypeOf(mlir::Type dtype);

/// `elements` has one of each of the call's inputs, unless it is a fill. As in ATen, the arithmetic of bf16 is in
/// f32.
mlir::Value emitElementwise(mlir::ImplicitLocOpBuilder &builder, compute::CallOp call, mlir::ValueRange elements);
/// An integer element counts as signed.
mlir::Value emitConversion(mlir::ImplicitLocOpBuilder &builder, mlir::Value element, mlir::Type dtype);
mlir::Value emitConstant(mlir::ImplicitLocOpBuilder &builder, double value, mlir::Type dtype);

} // namespace fsdpc
