#pragma once

// For passes that look for patterns of calls, and replace them.

#include "dialects/fsdp/Fsdp.h"

#include <variant>

namespace fsdpc {

/// Null where a call leaves the argument out, or passes `none`.
mlir::Attribute argumentOf(compute::CallOp call, size_t number);
std::optional<int64_t> integerOf(mlir::Attribute argument);
/// Also of an integer or a Boolean.
std::optional<double> realOf(mlir::Attribute argument);
/// The tensor that is an argument, or null.
mlir::Value tensorOf(compute::CallOp call, size_t number);
/// An argument that is a dimension, or a list of one, counted from the front of a tensor of this rank.
std::optional<size_t> dimOf(mlir::Attribute argument, size_t rank);

inline mlir::Type dtypeOf(mlir::Value tensor) { return compute::typeOf(tensor).getElementType(); }
/// Whether it has neither destinations nor a place in the arena yet, and draws no random numbers.
bool isPlain(compute::CallOp call);

/// If `tensor` is all of a call's result, both in row-major order, that result; or null.
mlir::OpResult findWholeResult(mlir::Value tensor);
/// The same for the first result of a call of `callee`.
compute::CallOp findProducer(mlir::Value tensor, llvm::StringRef callee);
/// The only op that reads `tensor` or a view of it, if that is a call of `callee`; or null.
compute::CallOp findOnlyConsumer(mlir::Value tensor, llvm::StringRef callee);

/// A null tensor stands for `none`.
using CallArgument = std::variant<mlir::Value, mlir::Attribute>;
compute::CallOp createCall(mlir::OpBuilder &builder, mlir::Location loc, llvm::StringRef callee,
                           llvm::ArrayRef<CallArgument> arguments, mlir::TypeRange results);
/// `tensor` itself, if it has the type.
mlir::Value createView(mlir::OpBuilder &builder, mlir::Value tensor, mlir::Type type);

} // namespace fsdpc
