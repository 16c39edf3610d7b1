#pragma once

// What the compiler knows about operators, all from the table in Operators.cpp. A call of an operator that the table
// lacks is valid, and no pass rewrites it.

#include "dialects/compute/Compute.h"

namespace fsdpc::compute {

inline constexpr llvm::StringLiteral kKernelCallee = "fsdpc.kernel";

/// Capture marks with it the calls in rules that PyTorch knows to be pointwise.
inline constexpr llvm::StringLiteral kPointwiseAttribute = "fsdp.pointwise";

/// The operators that some pass recognises. NamedCalls.h has op classes for them.
enum class Kind : uint8_t {
  Other,
  Kernel,

  Mm,
  Addmm,
  BatchMatmul,
  WideMatmul,
  AddMatmul,
  Convolution,
  ConvolutionBackward,
  EmbeddingBackward,
  AddRows,

  Attention,
  AttentionBackward,
  CudaAttention,
  CudaAttentionBackward,

  GroupedMatmul,
  Embedding,
  Shuffle,
  Dispatch,
  Softmax,
  SoftmaxBackward,
  LogSoftmax,
  LogSoftmaxBackward,
  NllLoss,
  NllLossBackward,
  LinearCrossEntropy,

  LayerNorm,
  LayerNormBackward,
  GroupNorm,
  GroupNormBackward,
  BatchNorm,
  BatchNormBackward,

  Cast,
  Clone,
  Ones,
  Zeros,
  Full,
  Arange,
  Cat,
  Index,
  Sum,
  Amax,
  Amin,
  Cumsum,
  Tril,
  Triu,
  MaskedFill,
  Where,

  Add,
  Subtract,
  Multiply,
  Abs,
  Not,
  And,
  Or,
  Equal,
  NotEqual,
  Less,
  LessOrEqual,
  Greater,
  GreaterOrEqual,
};

/// An operator's properties hold for all of its overloads.
enum Property : uint8_t {
  /// In backward, the operator takes whatever forward took, and checks no data that forward did not.
  CannotFail = 1 << 0,
  /// The operator reads only those elements of its first input that its other inputs point to.
  LooksUp = 1 << 1,
  /// The operator passes once over its inputs, and copies none of them unless it converts their dtype.
  Streams = 1 << 2,
  /// Each element of the result depends only on those at its place in the broadcast inputs, whatever their dtypes.
  Pointwise = 1 << 3,
  /// The operator's first argument is a shape, and all elements of its result are equal.
  Fills = 1 << 4,
};

/// `Other` if `op` is no call, or calls an overload that the table has no signature for.
Kind kindOf(mlir::Operation *op);
bool hasProperty(CallOp call, Property property);

/// The callee of the table's first operator of this kind.
llvm::StringRef calleeFor(Kind kind);
/// The position of the argument of this name, if the call's signature has one.
std::optional<size_t> findArgument(CallOp call, llvm::StringRef name);
/// Whether a call passes arguments after those of its signature, such as a factor or an `out`.
bool hasUnnamedArguments(CallOp call);

/// Checks a call's arguments and results against its operator's signature, if there is one.
mlir::LogicalResult verifySignature(CallOp call);

} // namespace fsdpc::compute
