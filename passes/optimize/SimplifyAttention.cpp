#include "passes/Builders.h"
#include "passes/Passes.h"
#include "passes/analysis/Aliases.h"
#include "passes/analysis/Calls.h"
#include "passes/analysis/Masks.h"

using namespace mlir;

namespace fsdpc {

#define GEN_PASS_DEF_SIMPLIFYATTENTION
#include "passes/Passes.h.inc"

namespace {

// Among forward's arguments. In backward's, the tensors come one later and the options four.
constexpr size_t kMask = 3;
constexpr size_t kCausal = 5;
constexpr size_t kBackwardShift = 4;

void dropMask(compute::CallOp call, size_t shift, bool isCausal) {
  Builder builder(call);
  SmallVector<Attribute> arguments(call.getArguments().getValue());
  arguments[kMask + shift] = builder.getUnitAttr();
  if (isCausal)
    arguments[kCausal + shift] = builder.getBoolAttr(true);
  call.setArgumentsAttr(builder.getArrayAttr(arguments));
  call.getInputsMutable().erase(call.getInputs().size() - 1);
}

/// Whether `groups` is [batch, groups, repeats, tokens, width] of the same elements as `heads`.
bool splitsHeads(const Strided &groups, const Strided &heads) {
  if (groups.sizes.size() != 5 || groups.base != heads.base || groups.offset != heads.offset)
    return false;
  const Sizes &size = groups.sizes;
  const Sizes &stride = heads.strides;
  return heads.sizes == Sizes{size[0], size[1] * size[2], size[3], size[4]} &&
         groups.strides == Sizes{stride[0], size[1] == 1 ? 0 : stride[1] * size[2], stride[1], stride[2], stride[3]};
}

/// What was repeated to make these heads, as [batch, groups, repeats, tokens, width]; or null.
Value findRepeated(Value heads) {
  if (auto cast = findProducer(heads, "aten._to_copy"); cast && sizesOf(cast.getResult(0)) == sizesOf(heads))
    heads = cast.getInputs()[0];
  auto copy = findProducer(heads, "aten.clone");
  if (!copy || !splitsHeads(Strided(copy.getResult(0)), Strided(heads)))
    return nullptr;
  const Value source = copy.getInputs()[0];
  return Strided(source).strides[2] == 0 ? source : nullptr;
}

/// The call that sums a gradient of repeated heads, if it serves nothing else; or null.
compute::CallOp findGroupSum(Value gradient, ArrayRef<Polynomial> groups) {
  if (auto cast = findOnlyConsumer(gradient, "aten._to_copy"); cast && cast.getInputs()[0] == gradient)
    gradient = cast.getResult(0);
  auto sum = findOnlyConsumer(gradient, "aten.sum.dim_IntList");
  const bool fits = sum && dimOf(argumentOf(sum, 1), 5) == 2 && integerOf(argumentOf(sum, 2)) == 1 &&
                    ArrayRef(sizesOf(sum.getInputs()[0])) == groups &&
                    splitsHeads(Strided(sum.getInputs()[0]), Strided(gradient));
  return fits ? sum : nullptr;
}

Value firstOfEachGroup(OpBuilder &builder, Value repeated, Type dtype) {
  SmallVector<AffineExpr> sizes(compute::typeOf(repeated).getSizes());
  SmallVector<AffineExpr> strides = compute::typeOf(repeated).getStrides();
  sizes.erase(sizes.begin() + 2);
  strides.erase(strides.begin() + 2);
  const auto type = builder.getType<compute::TensorType>(dtypeOf(repeated), sizes, strides);
  const Value heads = createView(builder, repeated, type);
  return dtype == dtypeOf(repeated)
             ? heads
             : createCast(builder, repeated.getLoc(), heads, type.withElementType(dtype).asRowMajor()).getResult(0);
}

/// Where `cast` only makes the gradient head-major for a copy that makes it token-major again, skips both.
void skipCopyBack(Value gradient, compute::CallOp cast) {
  auto copy = findOnlyConsumer(cast.getResult(0), "aten.clone");
  if (!copy || dtypeOf(copy.getResult(0)) != dtypeOf(gradient) || !compute::typeOf(copy.getResult(0)).isRowMajor())
    return;
  const Strided seen(copy.getInputs()[0]);
  const Strided whole(cast.getResult(0));
  const auto byToken = [](const Sizes &dims) { return Sizes{dims[0], dims[3], dims[1], dims[4]}; };
  if (seen.base != whole.base || seen.offset != 0 || seen.sizes != byToken(whole.sizes) ||
      seen.strides != byToken(whole.strides))
    return;
  OpBuilder builder(copy);
  copy.getResult(0).replaceAllUsesWith(createView(builder, gradient, copy.getResult(0).getType()));
}

/// Has backward yield one gradient for each group, token-major, in place of the sum.
void narrowGradient(Value gradient, Value heads, compute::CallOp sum) {
  OpBuilder builder(gradient.getContext());
  const ArrayRef<AffineExpr> size = compute::typeOf(heads).getSizes();
  const AffineExpr one = builder.getAffineConstantExpr(1);
  SmallVector<AffineExpr> strides = {size[2] * size[1] * size[3], size[3], size[1] * size[3], one};
  gradient.setType(builder.getType<compute::TensorType>(dtypeOf(gradient), size, strides));
  if (!sum)
    return;
  builder.setInsertionPoint(sum);
  strides.insert(strides.begin() + 2, one);
  const compute::TensorType summed = compute::typeOf(sum.getResult(0));
  const Value view = createView(builder, gradient,
                                builder.getType<compute::TensorType>(dtypeOf(gradient), summed.getSizes(), strides));
  auto cast = createCast(builder, sum.getLoc(), view, summed);
  sum.replaceAllUsesWith(cast);
  skipCopyBack(gradient, cast);
}

void groupHeads(compute::CallOp forward, compute::CallOp backward) {
  std::array<Value, 2> repeated;
  std::array<compute::CallOp, 2> sums;
  for (const unsigned n : {0, 1}) {
    repeated[n] = findRepeated(forward.getInputs()[1 + n]);
    if (!repeated[n] || sizesOf(repeated[n])[2] != sizesOf(repeated[0])[2])
      return;
    if (!backward || backward.getResult(1 + n).use_empty())
      continue;
    sums[n] = findGroupSum(backward.getResult(1 + n), sizesOf(repeated[n]));
    if (!sums[n])
      return;
  }
  OpBuilder builder(forward);
  for (const unsigned n : {0, 1}) {
    const Value heads = firstOfEachGroup(builder, repeated[n], dtypeOf(forward.getInputs()[1 + n]));
    forward->setOperand(1 + n, heads);
    if (backward) {
      backward->setOperand(2 + n, heads);
      narrowGradient(backward.getResult(1 + n), heads, sums[n]);
    }
  }
}

void simplify(compute::CallOp forward, Masks &masks) {
  const auto hasHeads = [](Value input) { return sizesOf(input).size() == 4; };
  if (forward.getArguments().size() != 7 || forward.getNumResults() != 3 || forward.getInputs().size() < 3 ||
      !llvm::all_of(forward.getInputs(), hasHeads))
    return;
  auto backward = findOnlyConsumer(forward.getResult(2), "fsdpc.attention_backward");
  if (backward ? backward.getArguments().size() != 11 || backward.getNumResults() != 3 ||
                     backward.getInputs().size() != forward.getInputs().size() + kBackwardShift
               : !forward.getResult(2).use_empty())
    return;
  // Hooks on saved tensors may hand backward others.
  for (auto [number, input] : llvm::enumerate(forward.getInputs()))
    if (backward && Strided(input) != Strided(backward.getInputs()[number + (number == kMask ? kBackwardShift : 1)]))
      return;
  const Value mask = tensorOf(forward, kMask);
  if (mask && dtypeOf(mask).isInteger(1) && (masks.isCausal(mask) || masks.hidesNothing(mask))) {
    dropMask(forward, 0, masks.isCausal(mask));
    if (backward)
      dropMask(backward, kBackwardShift, masks.isCausal(mask));
  }
  groupHeads(forward, backward);
}

struct SimplifyAttentionPass : impl::SimplifyAttentionBase<SimplifyAttentionPass> {
  void runOnOperation() override {
    const compute::Bounds bounds(getOperation());
    for (auto function : getOperation().getOps<fsdp::FuncOp>()) {
      Masks masks(bounds);
      for (auto call : llvm::to_vector(function.getOps<compute::CallOp>()))
        if (call.getCallee() == "fsdpc.attention")
          simplify(call, masks);
      eraseDeadOps(function);
    }
  }
};

} // namespace
} // namespace fsdpc
