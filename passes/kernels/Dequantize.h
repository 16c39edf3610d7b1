#pragma once

#include "dialects/fsdp/Fsdp.h"
#include "schema/Quantized.h"

namespace fsdpc {

/// Of a kernel that turns a quantised weight's bytes into its values: the format, and the weight's shape.
inline constexpr llvm::StringLiteral kDequantizesAttribute = "fsdp.dequantizes";
inline constexpr llvm::StringLiteral kWeightShapeAttribute = "fsdp.shape";
inline constexpr int64_t kDequantizeThreads = 256;

/// The adjacent elements that such a kernel computes at once. They never span two blocks.
inline int64_t dequantizedLanes(const schema::QuantizedLayout &layout, bool isGpu) {
  return std::gcd(layout.blockElements, isGpu ? 8 : 16);
}

/// Calls the kernel that gives a quantised parameter's values in `type`, and adds it to `kernels` if it is new.
mlir::Value createDequantization(mlir::OpBuilder &builder, mlir::Location loc, fsdp::ParameterOp parameter,
                                 mlir::Value bytes, compute::TensorType type, mlir::SymbolTable &kernels, bool isGpu);

} // namespace fsdpc
