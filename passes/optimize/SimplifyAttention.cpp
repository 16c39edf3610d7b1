#include "passes/Builders.h"
#include "passes/Passes.h"
#include "passes/analysis/Aliases.h"
#include "passes/analysis/Calls.h"
#include "passes/optimize/BuildVisibility.h"

using namespace mlir;

namespace fsdpc {

#define GEN_PASS_DEF_SIMPLIFYATTENTION
#include "passes/Passes.h.inc"

namespace {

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
  if (auto cast = findProducer<compute::CastOp>(heads); cast && sizesOf(cast.getResult(0)) == sizesOf(heads))
    heads = cast.getInput();
  auto copy = findProducer<compute::CloneOp>(heads);
  if (!copy || !splitsHeads(Strided(copy.getResult(0)), Strided(heads)))
    return nullptr;
  const Value source = copy.getInput();
  return Strided(source).strides[2] == 0 ? source : nullptr;
}

/// The call that sums a gradient of repeated heads, if it serves nothing else; or null.
compute::CallOp findGroupSum(Value gradient, ArrayRef<Polynomial> groups) {
  if (auto cast = findOnlyConsumer<compute::CastOp>(gradient); cast && cast.getInput() == gradient)
    gradient = cast.getResult(0);
  auto sum = findOnlyConsumer<compute::SumOp>(gradient);
  const bool fits = sum && sum.getOnlyDim() == 2 && sum.keepsDims() && ArrayRef(sizesOf(sum.getInput())) == groups &&
                    splitsHeads(Strided(sum.getInput()), Strided(gradient));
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

/// If `cast` only makes the gradient head-major for a copy that makes it token-major again, the gradient skips both.
void skipCopyBack(Value gradient, compute::CallOp cast) {
  auto copy = findOnlyConsumer<compute::CloneOp>(cast.getResult(0));
  if (!copy || dtypeOf(copy.getResult(0)) != dtypeOf(gradient) || !compute::typeOf(copy.getResult(0)).isRowMajor())
    return;
  const Strided seen(copy.getInput());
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

void groupHeads(compute::AttentionOp forward, compute::AttentionBackwardOp backward) {
  // Each array has the keys' entry, and then the values'.
  const std::array<OpOperand *, 2> operands = forward.getKeyAndValue();
  const auto gradients = backward ? backward.getKeyAndValueGradients() : std::array<Value, 2>();
  std::array<Value, 2> repeated;
  std::array<compute::CallOp, 2> sums;
  for (const unsigned n : {0, 1}) {
    repeated[n] = findRepeated(operands[n]->get());
    if (!repeated[n] || sizesOf(repeated[n])[2] != sizesOf(repeated[0])[2])
      return;
    if (!backward || gradients[n].use_empty())
      continue;
    sums[n] = findGroupSum(gradients[n], sizesOf(repeated[n]));
    if (!sums[n])
      return;
  }
  OpBuilder builder(forward);
  for (const unsigned n : {0, 1}) {
    const Value heads = firstOfEachGroup(builder, repeated[n], dtypeOf(operands[n]->get()));
    operands[n]->set(heads);
    if (backward) {
      backward.getKeyAndValue()[n]->set(heads);
      narrowGradient(gradients[n], heads, sums[n]);
    }
  }
}

/// Hooks on saved tensors may hand backward other operands than forward had.
bool haveSameOperands(compute::AttentionOp forward, compute::AttentionBackwardOp backward) {
  const auto same = [](Value a, Value b) { return a && b ? Strided(a) == Strided(b) : a == b; };
  const compute::Visibility ahead = forward.getVisibility();
  const compute::Visibility back = backward.getVisibility();
  return same(forward.getQuery(), backward.getQuery()) && same(forward.getKey(), backward.getKey()) &&
         same(forward.getValue(), backward.getValue()) && same(ahead.mask, back.mask) &&
         same(ahead.queryGroups, back.queryGroups) && same(ahead.keyGroups, back.keyGroups);
}

/// Replaces masks by their factors. Layers that share a mask share what is built for it.
class MaskReplacer {
public:
  explicit MaskReplacer(const compute::Bounds &bounds) : bounds(bounds), masks(bounds) {}

  compute::Visibility simplify(compute::AttentionOp attention) {
    const compute::Visibility given = attention.getVisibility();
    if (!given.mask || given.before || given.after)
      return given;
    const auto [entry, isNew] =
        built.try_emplace({given.mask, given.queryGroups, given.keyGroups, given.isCausal ? 1 : 0}, given);
    if (isNew)
      if (const std::optional<MaskFactors> factors = findMaskFactors(given.mask, masks, bounds))
        entry->second = buildVisibility(attention, *factors);
    return entry->second;
  }

private:
  const compute::Bounds &bounds;
  Masks masks;
  DenseMap<std::tuple<Value, Value, Value, int>, compute::Visibility> built;
};

void simplify(compute::AttentionOp forward, MaskReplacer &replacer) {
  auto backward = findOnlyConsumer<compute::AttentionBackwardOp>(forward.getState());
  if (backward ? !haveSameOperands(forward, backward) : !forward.getState().use_empty())
    return;
  groupHeads(forward, backward);
  const compute::Visibility visibility = replacer.simplify(forward);
  forward.setVisibility(visibility);
  if (backward)
    backward.setVisibility(visibility);
}

struct SimplifyAttentionPass : impl::SimplifyAttentionBase<SimplifyAttentionPass> {
  void runOnOperation() override {
    const compute::Bounds bounds(getOperation());
    for (auto function : getOperation().getOps<fsdp::FuncOp>()) {
      MaskReplacer replacer(bounds);
      for (auto attention : function.getOps<compute::AttentionOp>())
        simplify(attention, replacer);
      eraseDeadOps(function);
    }
  }
};

} // namespace
} // namespace fsdpc
