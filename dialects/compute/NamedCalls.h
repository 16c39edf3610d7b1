#pragma once

// Op classes for the calls that passes take apart. Each is a `compute.call` whose callee is of certain kinds, so `isa`,
// `dyn_cast`, `getOps` and `walk` work on them. The verifier has checked every argument against its signature in
// Operators.cpp, so an accessor returns null only where that signature says `?` or `any`.

#include "dialects/compute/Arguments.h"
#include "dialects/compute/Operators.h"

namespace fsdpc::compute {

class NamedCall : public CallOp {
public:
  using CallOp::CallOp;

  /// `OpRewritePattern` would take every call for this class. `addCallPattern` in passes/Patterns.h checks the callee.
  static llvm::StringLiteral getOperationName() = delete;

  Kind getKind() { return kindOf(getOperation()); }

protected:
  bool has(llvm::StringRef name) { return findArgument(*this, name).has_value(); }
  size_t position(llvm::StringRef name);
  mlir::Attribute argument(llvm::StringRef name) { return argumentOf(*this, position(name)); }
  mlir::OpOperand *operand(llvm::StringRef name) { return operandOf(*this, position(name)); }
  mlir::Value tensor(llvm::StringRef name) { return tensorOf(*this, position(name)); }
  bool isTrue(llvm::StringRef name) { return integerOf(argument(name)) == 1; }
  /// The argument `name` as a dimension of `tensor`. Empty if it is out of range, or a list of several.
  std::optional<size_t> dim(llvm::StringRef name, mlir::Value tensor) {
    return dimOf(argument(name), typeOf(tensor).getSizes().size());
  }
};

/// The calls of these kinds, with the accessors of `Accessors`.
template <typename Accessors, Kind... kinds> class CallOf : public Accessors {
public:
  using Accessors::Accessors;
  static bool classof(mlir::Operation *op) {
    const Kind kind = kindOf(op);
    return ((kind == kinds) || ...);
  }
};

/// PyTorch may pass a number for a tensor. Such a call is none of these classes.
template <Kind... kinds> class UnaryCallOf : public NamedCall {
public:
  using NamedCall::NamedCall;
  static bool classof(mlir::Operation *op) {
    return CallOf<NamedCall, kinds...>::classof(op) && UnaryCallOf(op).getInput();
  }
  mlir::Value getInput() { return tensor("input"); }
};

//===----------------------------------------------------------------------===//
// Matmuls, convolutions and embeddings
//===----------------------------------------------------------------------===//

/// `addend + lhs @ rhs`, perhaps batched or scaled.
class MatmulOp : public CallOf<NamedCall, Kind::Mm, Kind::Addmm, Kind::BatchMatmul, Kind::WideMatmul, Kind::AddMatmul> {
public:
  using CallOf::CallOf;
  mlir::OpOperand &getLhsMutable() { return *operand("lhs"); }
  mlir::Value getLhs() { return tensor("lhs"); }
  mlir::Value getRhs() { return tensor("rhs"); }
  /// Null if the operator adds nothing.
  mlir::Value getAddend() { return has("addend") ? tensor("addend") : nullptr; }
  /// Whether the call is ATen's `lhs @ rhs` of two matrices, and nothing more.
  bool isMm() { return getKind() == Kind::Mm && !hasUnnamedArguments(*this); }
  /// Whether the call is ATen's `addend + lhs @ rhs` of two matrices, and nothing more.
  bool isAddmm() { return getKind() == Kind::Addmm && !hasUnnamedArguments(*this); }
};

/// `lhs @ rhs` in a wider dtype than theirs.
MatmulOp createWideMatmul(mlir::OpBuilder &builder, mlir::Location loc, mlir::Value lhs, mlir::Value rhs,
                          mlir::Type result);
MatmulOp createAddMatmul(mlir::OpBuilder &builder, mlir::Location loc, mlir::Value addend, mlir::Value lhs,
                         mlir::Value rhs);

/// A matmul for each group of rows with a matrix of its own or, if both operands are matrices, for each group of the
/// indices that are summed.
class GroupedMatmulOp : public CallOf<NamedCall, Kind::GroupedMatmul> {
public:
  using CallOf::CallOf;
  mlir::Value getLhs() { return tensor("lhs"); }
  mlir::Value getRhs() { return tensor("rhs"); }
  /// Where each group ends, or null.
  mlir::Value getEnds() { return tensor("ends"); }
  /// Whether the call is one of those two forms, and adds no bias.
  bool isOfRows() { return getEnds() && getInputs().size() == 3 && typeOf(getLhs()).getSizes().size() == 2; }
  bool sumsRows() { return typeOf(getRhs()).getSizes().size() == 2; }
};

/// A convolution, or its backward.
class ConvolutionOp : public CallOf<NamedCall, Kind::Convolution, Kind::ConvolutionBackward> {
public:
  using CallOf::CallOf;
  mlir::Value getInput() { return tensor("input"); }
  mlir::Value getWeight() { return tensor("weight"); }
  /// Forward's result, or backward's gradient of it.
  mlir::Value getOutput() { return getKind() == Kind::Convolution ? getResult(0) : tensor("gradient"); }
};

/// Adds each row of `gradient` to the row of a table that its index names.
class ScatterRowsOp : public CallOf<NamedCall, Kind::EmbeddingBackward, Kind::AddRows> {
public:
  using CallOf::CallOf;
  mlir::OpOperand &getGradientMutable() { return *operand("gradient"); }
  mlir::Value getGradient() { return tensor("gradient"); }
  mlir::Value getIndices() { return tensor("indices"); }
  mlir::Attribute getPaddingIndex() { return argument("padding_index"); }
  /// Null if the table starts from zeros.
  mlir::Value getAddend() { return has("addend") ? tensor("addend") : nullptr; }
  bool scalesByFrequency() { return has("scales_by_frequency") && isTrue("scales_by_frequency"); }
};

ScatterRowsOp createAddRows(mlir::OpBuilder &builder, mlir::Location loc, mlir::Value addend, mlir::Value gradient,
                            mlir::Value indices, mlir::Attribute paddingIndex);

/// The runtime's own sums, whose result may lie where their addend does.
class AccumulateOp : public CallOf<NamedCall, Kind::AddMatmul, Kind::AddRows> {
public:
  using CallOf::CallOf;
  mlir::Value getAddend() { return tensor("addend"); }
};

//===----------------------------------------------------------------------===//
// Collectives on activations
//===----------------------------------------------------------------------===//

/// The call that stands for an `fsdp.shuffle` until that is started.
class ShuffleCallOp : public CallOf<NamedCall, Kind::Shuffle> {
public:
  using CallOf::CallOf;
  mlir::Value getInput() { return tensor("input"); }
  mlir::StringAttr getAxis() { return mlir::dyn_cast_if_present<mlir::StringAttr>(argument("axis")); }
  int64_t getJoined() { return integerOf(argument("joined")).value_or(0); }
  /// Null for an all-gather.
  mlir::IntegerAttr getSplit() { return mlir::cast_if_present<mlir::IntegerAttr>(argument("split")); }
  /// The dimensions that the call joins or splits.
  llvm::SmallVector<size_t, 2> getMovedDims();
  bool foldsJoined() { return isTrue("folds_joined"); }
  bool foldsSplit() { return isTrue("folds_split"); }
  bool idleSendsZeros() { return isTrue("idle_sends_zeros"); }
};

/// The same for an `fsdp.dispatch`.
class DispatchCallOp : public CallOf<NamedCall, Kind::Dispatch> {
public:
  using CallOf::CallOf;
  mlir::OpOperand &getEndsMutable() { return *operand("ends"); }
  mlir::Value getEnds() { return tensor("ends"); }
  int64_t getRoute() { return integerOf(argument("route")).value_or(0); }
  bool goesBack() { return isTrue("goes_back"); }
};

//===----------------------------------------------------------------------===//
// Attention
//===----------------------------------------------------------------------===//

/// Which keys a query sees. It sees only those that every member allows.
struct Visibility {
  /// [batch, heads, queries, keys], or null.
  mlir::Value mask;
  bool isCausal = false;
  /// int64 [batch, queries] and [batch, keys], or both null. A query sees the keys of its own group.
  mlir::Value queryGroups;
  mlir::Value keyGroups;
  /// Query i sees the keys from `i - before` to `i + after`. A side that is null has no limit.
  mlir::AffineExpr before;
  mlir::AffineExpr after;
};

/// Attention or its backward. Queries, keys and values are [batch, heads, tokens, width].
class AnyAttentionOp : public CallOf<NamedCall, Kind::Attention, Kind::AttentionBackward, Kind::CudaAttention,
                                     Kind::CudaAttentionBackward> {
public:
  using CallOf::CallOf;
  mlir::Value getQuery() { return tensor("query"); }
  mlir::Value getKey() { return tensor("key"); }
  mlir::Value getValue() { return tensor("value"); }
  std::array<mlir::OpOperand *, 2> getKeyAndValue() { return {operand("key"), operand("value")}; }
  std::array<mlir::OpOperand *, 3> getQueryKeyAndValue() {
    return {operand("query"), operand("key"), operand("value")};
  }
  /// The mask is [batch, heads, queries, keys], or null.
  mlir::Value getMask() { return tensor("mask"); }
  bool hasDropout() { return realOf(argument("dropout")) != 0; }
  bool isCausal() { return isTrue("causal"); }
  bool isBackward() { return has("gradient"); }
  /// The operand of this name in the signature, or null.
  mlir::OpOperand *findOperand(llvm::StringRef name) { return has(name) ? operand(name) : nullptr; }

  Visibility getVisibility();

  void setVisibility(const Visibility &visibility);
  void selectCudaKernel();
  mlir::LogicalResult verifyGroups();
};

/// Attention as it is exported, before a target is selected.
class AttentionOp : public CallOf<AnyAttentionOp, Kind::Attention> {
public:
  using CallOf::CallOf;
  /// The random state, which only backward reads.
  mlir::Value getState() { return getResult(2); }
};

class AttentionBackwardOp : public CallOf<AnyAttentionOp, Kind::AttentionBackward> {
public:
  using CallOf::CallOf;
  std::array<mlir::Value, 2> getKeyAndValueGradients() { return {getResult(1), getResult(2)}; }
};

//===----------------------------------------------------------------------===//
// Softmax and the loss
//===----------------------------------------------------------------------===//

class SoftmaxOp : public CallOf<NamedCall, Kind::Softmax, Kind::LogSoftmax> {
public:
  using CallOf::CallOf;
  mlir::Value getInput() { return tensor("input"); }
  std::optional<size_t> getDim() { return dim("dim", getInput()); }
  bool isLog() { return getKind() == Kind::LogSoftmax; }
};

class SoftmaxBackwardOp : public CallOf<NamedCall, Kind::SoftmaxBackward, Kind::LogSoftmaxBackward> {
public:
  using CallOf::CallOf;
  mlir::Value getGradient() { return tensor("gradient"); }
  /// Forward's result.
  mlir::Value getOutput() { return tensor("output"); }
  std::optional<size_t> getDim() { return dim("dim", getGradient()); }
  bool isLog() { return getKind() == Kind::LogSoftmaxBackward; }
};

/// The negative log-likelihood of labels, whose input is log-probabilities.
class NllLossOp : public CallOf<NamedCall, Kind::NllLoss> {
public:
  using CallOf::CallOf;
  mlir::Value getInput() { return tensor("input"); }
  mlir::Value getLabels() { return tensor("labels"); }
  mlir::Value getClassWeights() { return tensor("class_weights"); }
  mlir::Attribute getIgnoredLabel() { return argument("ignored_label"); }
  /// Whether the reduction is `at::Reduction::Sum`.
  bool isSum() { return integerOf(argument("reduction")) == 2; }
  mlir::Value getLoss() { return getResult(0); }
  mlir::Value getTotalWeight() { return getResult(1); }
};

class NllLossBackwardOp : public CallOf<NamedCall, Kind::NllLossBackward> {
public:
  using CallOf::CallOf;
  mlir::Value getGradient() { return tensor("gradient"); }
  mlir::Value getInput() { return tensor("input"); }
};

/// The summed cross-entropy of `input @ weight + bias` with its gradients, for a chunk of rows at a time.
class LinearCrossEntropyOp : public CallOf<NamedCall, Kind::LinearCrossEntropy> {
public:
  using CallOf::CallOf;
  mlir::Value getInput() { return tensor("input"); }
  mlir::Value getWeight() { return tensor("weight"); }
  mlir::Value getBias() { return tensor("bias"); }
  mlir::Value getLabels() { return tensor("labels"); }
  mlir::Attribute getIgnoredLabel() { return argument("ignored_label"); }
  /// The gradients of the input, the weight and the bias. One is null if it was not asked for.
  std::array<mlir::Value, 3> getEachGradient();
  mlir::Value getLoss() { return getResult(0); }
  /// The scratch buffer for one chunk's logits.
  mlir::Value getChunk() { return getResult(1); }
  /// The gradients that were asked for, in the order input, weight, bias.
  mlir::ResultRange getGradients() { return getResults().drop_front(3); }
};

struct LinearCrossEntropyOperands {
  mlir::Value input;
  mlir::Value weight;
  /// `bias` is null for a projection that has none.
  mlir::Value bias;
  mlir::Value labels;
  mlir::Attribute ignoredLabel;
};

/// `wanted` says whether the input, the weight and the bias get a gradient. The last two are in f32.
LinearCrossEntropyOp createLinearCrossEntropy(mlir::OpBuilder &builder, mlir::Location loc,
                                              const LinearCrossEntropyOperands &operands, mlir::Type loss,
                                              mlir::Type chunk, std::array<bool, 3> wanted);

//===----------------------------------------------------------------------===//
// Norms
//===----------------------------------------------------------------------===//

/// A layer, group or batch norm, or its backward. Its statistics are the mean and 1 / deviation.
class NormOp : public CallOf<NamedCall, Kind::LayerNorm, Kind::LayerNormBackward, Kind::GroupNorm,
                             Kind::GroupNormBackward, Kind::BatchNorm, Kind::BatchNormBackward> {
public:
  using CallOf::CallOf;
  mlir::Value getInput() { return tensor("input"); }
  bool isBackward() { return has("gradient"); }
  bool isGroupNorm() { return getKind() == Kind::GroupNorm || getKind() == Kind::GroupNormBackward; }
  bool isBatchNorm() { return getKind() == Kind::BatchNorm || getKind() == Kind::BatchNormBackward; }
  bool isStatistic(mlir::OpOperand &use) {
    return isBackward() && (&use == operand("mean") || &use == operand("rstd"));
  }
  bool isStatistic(mlir::OpResult result) { return !isBackward() && result.getResultNumber() + 2 >= getNumResults(); }
};

template <Kind kind> class LayerNormCallOf : public CallOf<NormOp, kind> {
public:
  using CallOf<NormOp, kind>::CallOf;
  /// How many of the input's last dimensions are normalised.
  size_t getNormalisedRank() { return mlir::cast<mlir::ArrayAttr>(this->argument("shape")).size(); }
  mlir::Value getWeight() { return this->tensor("weight"); }
  mlir::Value getBias() { return this->tensor("bias"); }
};

/// The results are the output, the mean and 1 / deviation.
class LayerNormOp : public LayerNormCallOf<Kind::LayerNorm> {
public:
  using LayerNormCallOf::LayerNormCallOf;
  mlir::Attribute getEpsilon() { return argument("epsilon"); }
};

class LayerNormBackwardOp : public LayerNormCallOf<Kind::LayerNormBackward> {
public:
  using LayerNormCallOf::LayerNormCallOf;
  mlir::Value getGradient() { return tensor("gradient"); }
  mlir::Value getMean() { return tensor("mean"); }
  mlir::Value getRstd() { return tensor("rstd"); }
  /// Whether the results hold the gradients of the input, the weight and the bias.
  std::array<bool, 3> getOutputMask();
};

//===----------------------------------------------------------------------===//
// Copies, sums and arithmetic
//===----------------------------------------------------------------------===//

using CopyOp = UnaryCallOf<Kind::Cast, Kind::Clone>;
using CastOp = UnaryCallOf<Kind::Cast>;
using CloneOp = UnaryCallOf<Kind::Clone>;
using AbsOp = UnaryCallOf<Kind::Abs>;
/// A logical or a bitwise negation.
using NotOp = UnaryCallOf<Kind::Not>;
using OnesOp = CallOf<NamedCall, Kind::Ones>;

/// A copy of `tensor` with the dtype and the strides of `type`.
CastOp createCast(mlir::OpBuilder &builder, mlir::Location loc, mlir::Value tensor, TensorType type);

class SumOp : public UnaryCallOf<Kind::Sum> {
public:
  using UnaryCallOf::UnaryCallOf;
  /// Empty unless exactly one dimension is summed.
  std::optional<size_t> getOnlyDim() { return dim("dims", getInput()); }
  bool keepsDims() { return isTrue("keeps_dims"); }
};

class CumsumOp : public UnaryCallOf<Kind::Cumsum> {
public:
  using UnaryCallOf::UnaryCallOf;
  std::optional<size_t> getDim() { return dim("dim", getInput()); }
};

/// A tensor whose elements are all equal.
class FillOp : public CallOf<NamedCall, Kind::Ones, Kind::Zeros, Kind::Full> {
public:
  using CallOf::CallOf;
  /// Empty if the number depends on the batch.
  std::optional<double> getFilling() {
    if (getKind() == Kind::Full)
      return realOf(argument("filling"));
    return getKind() == Kind::Ones ? 1 : 0;
  }
};

/// Zeros the elements above a diagonal, or below it.
class TriangleOp : public UnaryCallOf<Kind::Tril, Kind::Triu> {
public:
  using UnaryCallOf::UnaryCallOf;
  bool isLower() { return getKind() == Kind::Tril; }
  /// Null for the main diagonal.
  mlir::Attribute getDiagonal() { return argument("diagonal"); }
};

class MaskedFillOp : public UnaryCallOf<Kind::MaskedFill> {
public:
  using UnaryCallOf::UnaryCallOf;
  mlir::Value getMask() { return tensor("mask"); }
  /// Empty unless it is a constant number.
  std::optional<double> getFilling() { return realOf(argument("filling")); }
};

class WhereOp : public CallOf<NamedCall, Kind::Where> {
public:
  using CallOf::CallOf;
  static bool classof(mlir::Operation *op) {
    return CallOf::classof(op) && WhereOp(op).getIfTrue() && WhereOp(op).getIfFalse();
  }
  mlir::Value getChooser() { return tensor("condition"); }
  mlir::Value getIfTrue() { return tensor("if_true"); }
  mlir::Value getIfFalse() { return tensor("if_false"); }
};

class CatOp : public CallOf<NamedCall, Kind::Cat> {
public:
  using CallOf::CallOf;
  mlir::OperandRange getParts() { return tensorsOf(*this, position("parts")); }
  std::optional<size_t> getDim() { return argument("dim") ? dim("dim", getResult(0)) : 0; }
};

class IndexOp : public UnaryCallOf<Kind::Index> {
public:
  using UnaryCallOf::UnaryCallOf;
  mlir::OperandRange getIndices() { return tensorsOf(*this, position("indices")); }
  /// Whether some dimension is taken whole, as in `x[:, i]`.
  bool skipsDims() { return mlir::cast<mlir::ArrayAttr>(argument("indices")).size() != getIndices().size(); }
};

/// A tensor times a number.
class MultiplyOp : public CallOf<NamedCall, Kind::Multiply> {
public:
  using CallOf::CallOf;
  static bool classof(mlir::Operation *op) {
    return CallOf::classof(op) && MultiplyOp(op).getInput() && op->getNumOperands() == 1;
  }
  mlir::Value getInput() { return tensor("lhs"); }
  mlir::Attribute getFactor() { return argument("rhs"); }
};

/// Either side may be a number, and its tensor is then null.
class BinaryOp : public CallOf<NamedCall, Kind::Add, Kind::Subtract, Kind::And, Kind::Or, Kind::Equal, Kind::NotEqual,
                               Kind::Less, Kind::LessOrEqual, Kind::Greater, Kind::GreaterOrEqual> {
public:
  using CallOf::CallOf;
  mlir::Value getLhs() { return tensor("lhs"); }
  mlir::Value getRhs() { return tensor("rhs"); }
  /// Null if `rhs` is a tensor.
  mlir::Attribute getRhsNumber() { return getRhs() ? nullptr : argument("rhs"); }
  /// Whether the call is `lhs + rhs` of two tensors, without a factor.
  bool addsTensors() { return getKind() == Kind::Add && getLhs() && getRhs() && !hasUnnamedArguments(*this); }
};

} // namespace fsdpc::compute
