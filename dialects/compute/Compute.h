#pragma once

#include "dialects/compute/Traits.h"
#include "mlir/Bytecode/BytecodeOpInterface.h"
#include "mlir/IR/AffineExpr.h"
#include "mlir/IR/Builders.h"
#include "mlir/IR/BuiltinOps.h"
#include "mlir/IR/Dialect.h"
#include "mlir/IR/OpImplementation.h"
#include "mlir/Interfaces/SideEffectInterfaces.h"

#include "dialects/compute/ComputeDialect.h.inc"

#define GET_TYPEDEF_CLASSES
#include "dialects/compute/ComputeTypes.h.inc"
#define GET_ATTRDEF_CLASSES
#include "dialects/compute/ComputeAttrs.h.inc"

namespace fsdpc::compute {

/// `f64[]`, the type of losses, counts and norms.
TensorType getNumberType(mlir::MLIRContext *context);

/// PyTorch's name for an element type ("float32"), or "" if tensors cannot hold it.
llvm::StringRef getDtypeName(mlir::Type elementType);

/// Parses an affine expression over s0, s1, ...
mlir::ParseResult parseSize(mlir::AsmParser &parser, mlir::AffineExpr &size);
mlir::ParseResult parseSizeAttr(mlir::OpAsmParser &parser, SizeAttr &size);
void printSizeAttr(mlir::OpAsmPrinter &printer, mlir::Operation *op, SizeAttr size);

/// These parse and print tensor types without their `!compute.tensor<>` wrapping, separated by commas.
mlir::ParseResult parseTensors(mlir::AsmParser &parser, llvm::SmallVectorImpl<mlir::Type> &types);
void printTensors(mlir::AsmPrinter &printer, mlir::TypeRange types);

inline TensorType typeOf(mlir::Value tensor) { return mlir::cast<TensorType>(tensor.getType()); }

} // namespace fsdpc::compute

#define GET_OP_CLASSES
#include "dialects/compute/ComputeOps.h.inc"
