#pragma once

// The syntax and the checks that the generated code of collectives and copies calls.

#include "dialects/fsdp/Fsdp.h"

namespace fsdpc::fsdp {

mlir::ParseResult parseAxes(mlir::OpAsmParser &parser, mlir::ArrayAttr &axes);
void printAxes(mlir::OpAsmPrinter &printer, mlir::Operation *op, mlir::ArrayAttr axes);
mlir::ParseResult parseModes(mlir::OpAsmParser &parser, ModesAttr &modes);
void printModes(mlir::OpAsmPrinter &printer, mlir::Operation *op, ModesAttr modes);
mlir::ParseResult parseTensorList(mlir::OpAsmParser &parser, llvm::SmallVectorImpl<mlir::Type> &types);
void printTensorList(mlir::OpAsmPrinter &printer, mlir::Operation *op, mlir::TypeRange types);

/// How large a collective's target is: like its source, like the sources of all ranks, or like one rank's part of it.
enum class TargetSize : uint8_t { Equal, Gathered, Scattered };

mlir::LogicalResult verifyCollective(Transfer op, TargetSize size);
mlir::LogicalResult verifyReduceScatter(Transfer op);
mlir::LogicalResult verifyCopy(Transfer op);

} // namespace fsdpc::fsdp
