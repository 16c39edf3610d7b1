#pragma once

// A call's arguments by position, for code that treats many operators alike. NamedCalls.h has them by name.

#include "dialects/compute/Compute.h"

#include <variant>

namespace fsdpc::compute {

/// Null where a call leaves the argument out, or passes `none`.
mlir::Attribute argumentOf(CallOp call, size_t number);
/// The operand that holds an argument, or null if the argument is no tensor.
mlir::OpOperand *operandOf(CallOp call, size_t number);
/// The tensor that is an argument, or null.
mlir::Value tensorOf(CallOp call, size_t number);
/// The tensors in an argument that is a list.
mlir::OperandRange tensorsOf(CallOp call, size_t number);

/// The value of an integer or a Boolean argument.
std::optional<int64_t> integerOf(mlir::Attribute argument);
/// The value of a real, an integer or a Boolean argument.
std::optional<double> realOf(mlir::Attribute argument);
/// An argument that is a dimension, or a list of one, counted from the front of a tensor of this rank.
std::optional<size_t> dimOf(mlir::Attribute argument, size_t rank);

/// A null tensor stands for `none`.
using CallArgument = std::variant<mlir::Value, mlir::Attribute>;
CallOp createCall(mlir::OpBuilder &builder, mlir::Location loc, llvm::StringRef callee,
                  llvm::ArrayRef<CallArgument> arguments, mlir::TypeRange results);

/// Replaces an argument, and drops the tensors that it held. `constant` holds no tensor.
void setArgument(CallOp call, size_t number, mlir::Attribute constant);

} // namespace fsdpc::compute
