#include "passes/optimize/BuildVisibility.h"

#include "passes/Builders.h"
#include "passes/analysis/Calls.h"

using namespace mlir;

namespace fsdpc {
namespace {

/// The groups of the queries and of the keys.
using GroupPair = std::pair<Value, Value>;

class VisibilityBuilder {
public:
  explicit VisibilityBuilder(compute::AttentionOp attention)
      : builder(attention), loc(attention.getLoc()), one(builder.getAffineConstantExpr(1)),
        scores(compute::typeOf(attention.getQuery()).getSizes().drop_back()) {
    scores.push_back(compute::typeOf(attention.getKey()).getSizes()[2]);
  }

  /// All flags in one mask, which is broadcast along the queries.
  Value buildKeyMask(ArrayRef<MaskFactors::Flag> flags) {
    SmallVector<AffineExpr> sizes = {one, one, one, scores[KeyLoop]};
    for (const ScoreLoop loop : {SampleLoop, HeadLoop})
      if (llvm::any_of(flags, [&](const auto &flag) { return flag.access.place.stepOf(loop) != 0; }))
        sizes[loop] = scores[loop];
    Value all;
    for (const MaskFactors::Flag &flag : flags) {
      const Value next = holds(view(flag.access, {SampleLoop, HeadLoop, QueryLoop, KeyLoop}, sizes), flag.isNegated);
      all = all ? call("aten.logical_and", {all, next}, typeLike(next, builder.getI1Type())) : next;
    }
    const Strided compact(all);
    Linear place{compact.offset, {}};
    for (auto [loop, stride] : llvm::enumerate(compact.strides))
      place = place + (Linear::counter(loop) * stride);
    return view({compact.base, place}, {SampleLoop, HeadLoop, QueryLoop, KeyLoop}, scores);
  }

  GroupPair buildGroups(const MaskFactors::Groups &groups) {
    const Value ofQueries = ofTokens(groups.ofQuery, QueryLoop);
    const Value ofKeys = ofTokens(groups.ofKey, KeyLoop);
    const Value wide = asInt64(ofQueries);
    return {wide, Strided(ofQueries) == Strided(ofKeys) ? wide : asInt64(ofKeys)};
  }

  /// All keys are in group 1, and so is each query for which the flag holds.
  GroupPair buildGroups(const MaskFactors::Flag &flag) {
    const Value single = call("aten.ones", {builder.getArrayAttr({}), TypeAttr::get(builder.getI64Type())},
                              compute::TensorType::get(builder.getI64Type(), {}));
    return {asInt64(holds(ofTokens(flag.access, QueryLoop), flag.isNegated)), ofTokens({single, {}}, KeyLoop)};
  }

  /// Groups that are equal where both of these are. Ranks stand in for the groups, so that nothing overflows.
  GroupPair intersect(GroupPair first, GroupPair second) {
    const bool areShared = first.first == first.second && second.first == second.second;
    const AffineExpr tokens = areShared ? scores[QueryLoop] : scores[QueryLoop] + scores[KeyLoop];
    const auto type = builder.getType<compute::TensorType>(builder.getI64Type(), ArrayRef{scores[SampleLoop], tokens},
                                                           ArrayRef<AffineExpr>());
    const auto ranksOf = [&](GroupPair groups) {
      const Value all = areShared ? createCast(builder, loc, groups.first, type).getResult(0) : join(groups, type);
      const Value sorted = createCall(builder, loc, "aten.sort", {all}, {type, type}).getResult(0);
      return call("aten.searchsorted.Tensor", {sorted, all}, type);
    };
    const Value both =
        call("aten.add.Tensor", {ranksOf(first), ranksOf(second), builder.getAttr<compute::SizeAttr>(tokens)}, type);
    if (areShared)
      return {both, both};
    const auto part = [&](ScoreLoop loop, const Polynomial &start) {
      const Linear row = Linear::counter(SampleLoop) * Polynomial(tokens);
      return ofTokens({both, Linear{start, {}} + row + Linear::counter(loop)}, loop);
    };
    return {part(QueryLoop, 0), part(KeyLoop, Polynomial(scores[QueryLoop]))};
  }

private:
  static compute::TensorType typeLike(Value tensor, Type dtype) {
    return compute::typeOf(tensor).withElementType(dtype).asRowMajor();
  }

  Value call(StringRef callee, ArrayRef<CallArgument> arguments, Type result) {
    return createCall(builder, loc, callee, arguments, result).getResult(0);
  }

  /// The accessed elements as a tensor of these sizes, with a dimension for each of `loops`.
  Value view(const Access &access, ArrayRef<ScoreLoop> loops, ArrayRef<AffineExpr> sizes) {
    MLIRContext *context = builder.getContext();
    const auto strides =
        llvm::map_to_vector(loops, [&](ScoreLoop loop) { return access.place.stepOf(loop).toExpr(context); });
    const auto type = builder.getType<compute::TensorType>(dtypeOf(access.base), sizes, strides);
    if (access.place.offset == 0)
      return createView(builder, access.base, type);
    const auto offset = builder.getAttr<compute::SizeAttr>(access.place.offset.toExpr(context));
    return compute::ViewOp::create(builder, loc, type, access.base, offset).getResult();
  }

  Value ofTokens(const Access &access, ScoreLoop loop) {
    return view(access, {SampleLoop, loop}, {scores[SampleLoop], scores[loop]});
  }

  Value converted(Value tensor, Type dtype) {
    return dtypeOf(tensor) == dtype ? tensor : createCast(builder, loc, tensor, typeLike(tensor, dtype)).getResult(0);
  }
  Value asInt64(Value tensor) { return converted(tensor, builder.getI64Type()); }
  Value holds(Value flags, bool isNegated) {
    const Type boolean = builder.getI1Type();
    return isNegated ? call("aten.logical_not", {flags}, typeLike(flags, boolean)) : converted(flags, boolean);
  }

  /// For each sample, the groups of its queries and then those of its keys.
  Value join(GroupPair groups, Type type) {
    const Attribute tensor = builder.getAttr<compute::OperandAttr>();
    const ArrayAttr arguments =
        builder.getArrayAttr({builder.getArrayAttr({tensor, tensor}), builder.getI64IntegerAttr(1)});
    return compute::CallOp::create(builder, loc, type, compute::calleeFor(compute::Kind::Cat), arguments,
                                   ValueRange{groups.first, groups.second})
        .getResult(0);
  }

  OpBuilder builder;
  Location loc;
  AffineExpr one;
  /// The sizes of [batch, heads, queries, keys].
  SmallVector<AffineExpr> scores;
};

} // namespace

compute::Visibility buildVisibility(compute::AttentionOp attention, const MaskFactors &factors) {
  VisibilityBuilder builder(attention);
  compute::Visibility visibility = attention.getVisibility();
  visibility.mask = factors.keyFlags.empty() ? nullptr : builder.buildKeyMask(factors.keyFlags);

  GroupPair all = {visibility.queryGroups, visibility.keyGroups};
  const auto add = [&](GroupPair next) { all = all.first ? builder.intersect(all, next) : next; };
  for (const MaskFactors::Groups &groups : factors.groups)
    add(builder.buildGroups(groups));
  for (const MaskFactors::Flag &flag : factors.queryFlags)
    add(builder.buildGroups(flag));
  std::tie(visibility.queryGroups, visibility.keyGroups) = all;

  if (factors.before)
    visibility.before = factors.before->toExpr(attention.getContext());
  if (factors.after == Polynomial(0))
    visibility.isCausal = true;
  else if (factors.after)
    visibility.after = factors.after->toExpr(attention.getContext());
  return visibility;
}

} // namespace fsdpc
