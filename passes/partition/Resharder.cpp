#include "passes/partition/Resharder.h"

#include "passes/analysis/Aliases.h"

#include "mlir/IR/IRMapping.h"

using namespace mlir;

namespace fsdpc::partition {
namespace {

/// Each range is a message of its own. Beyond this many for each rank, a copy that packs them costs less.
constexpr int64_t kMaxRanges = 32;

Polynomial outerOf(const Polynomial &elements, const Cut &cut) { return elements.dividedBy(cut.period()).value_or(0); }

bool isWeight(Value base) {
  auto cast = base.getDefiningOp<compute::CastOp>();
  return cast ? isWeight(Strided(cast.getInput()).base) : base.getDefiningOp<fsdp::ReadParameterOp>() != nullptr;
}

} // namespace

Resharder::Resharder(fsdp::FuncOp function, Parts &parts, const SymbolTable &symbols)
    : function(function), axis(parts), symbols(symbols), build(function.getLoc(), function.getContext()) {
  build.setInsertionPointToEnd(function.getBody());
  for (const Value argument : function.getBody()->getArguments())
    hold(argument, argument);
}

LogicalResult Resharder::rewrite(function_ref<LogicalResult(Operation *)> visit) {
  const SmallVector<Operation *> old = llvm::to_vector(llvm::make_pointer_range(*function.getBody()));
  for (Operation *op : old) {
    build.setLoc(op->getLoc());
    if (isa<fsdp::BackwardOp>(op))
      for (auto &[base, others] : copies)
        llvm::erase_if(others, [](const Held &each) { return each.isTransient; });
    // A view that changes the dtype is a storage of its own to `Strided`.
    if ((!isa<compute::ViewOp>(op) || Strided(op->getResult(0)).base == op->getResult(0)) && failed(visit(op)))
      return failure();
  }
  for (Operation *op : llvm::reverse(old))
    op->erase();
  eraseDeadOps(function);
  return success();
}

void Resharder::hold(Value old, Value own, const Sharding &sharding) {
  held[old] = {own, sharding};
  copies.erase(old);
}

Value Resharder::whole(Value old) {
  const Strided seen(old);
  const Value storage = reshard(seen.base, {});
  // The old type stays as it is spelled, since declarations and signatures compare it.
  if (seen.base == old && storage.getType() == old.getType())
    return storage;
  return compute::ViewOp::create(
             build, old.getType(), storage,
             seen.offset == 0 ? nullptr : build.getAttr<compute::SizeAttr>(seen.offset.toExpr(old.getContext())))
      .getResult();
}

Value Resharder::partial(Value old) {
  const Strided seen(old);
  return build.view(reshard(seen.base, {Sharding::Kind::Partial}), seen);
}

Value Resharder::split(Value old, const DimCut &wanted) {
  Strided seen(old);
  const Polynomial part = axis.sizeOf(wanted.cut);
  if (const std::optional<Cut> cut = findStorageCut(seen, wanted, axis.bounds()))
    return build.view(reshard(seen.base, {Sharding::Kind::Split, *cut}), shrinkView(seen, *cut, wanted.dim, part));
  if (seen.strides[wanted.dim] == 0)
    return build.narrow(whole(old), wanted.dim, 0, wanted.cut.shrink(seen.sizes[wanted.dim], part));
  const Value packed = build.clone(whole(old));
  seen = Strided(packed);
  const Cut cut = wanted.cut.times(seen.strides[wanted.dim]);
  return build.view(slice(packed, productOf(seen.sizes), cut), shrinkView(seen, cut, wanted.dim, part));
}

Value Resharder::reshard(Value base, const Sharding &wanted) {
  const Held from = held.at(base);
  if (from.sharding == wanted)
    return from.own;
  for (const Held &each : copies[base])
    if (each.sharding == wanted)
      return each.own;
  const Held made = convert(base, from, wanted);
  // Once the terms are summed, nothing goes back to them.
  if (from.sharding.kind == Sharding::Kind::Partial)
    held[base] = made;
  else
    copies[base].push_back(made);
  return made.own;
}

Resharder::Held Resharder::convert(Value base, const Held &from, const Sharding &wanted) {
  using Kind = Sharding::Kind;
  const Polynomial elements = productOf(sizesOf(base));
  const Cut &cut = from.sharding.cut;
  if (from.sharding.kind == Kind::Partial)
    return {wanted.kind == Kind::Split ? scatter(from.own, elements, wanted.cut)
                                       : build.sum(stack(build.reshape(from.own, {elements})), 0),
            wanted};
  if (from.sharding.kind == Kind::Split && wanted.kind == Kind::Whole)
    return {gather(from.own, elements, cut), wanted, /*isTransient=*/true};
  if (wanted.kind == Kind::Partial)
    return {from.sharding.kind == Kind::Split && !cut.isFolded ? amongZeros(from.own, elements, cut)
                                                               : onFirstRank(reshard(base, {}), elements),
            wanted, /*isTransient=*/true};
  Value own = from.sharding.kind == Kind::Split ? transpose(from.own, elements, cut, wanted.cut) : nullptr;
  if (!own) {
    own = slice(reshard(base, {}), elements, wanted.cut);
    // A view would keep the whole activation alive.
    if (own.getDefiningOp<compute::ViewOp>() && Strided(own).base == Strided(reshard(base, {})).base && !isWeight(base))
      own = build.clone(own);
  }
  return {own, wanted, isWeight(base)};
}

bool Resharder::areFew(const Polynomial &ranges) const { return axis.maximumOf(ranges) <= kMaxRanges; }

Value Resharder::shuffle(Value tensor, const DimCut &joined, const std::optional<DimCut> &scattered, bool isOwnData) {
  Sizes shape = sizesOf(tensor);
  shape[joined.dim] = joined.cut.extent;
  if (scattered)
    shape[scattered->dim] = axis.sizeOf(scattered->cut);
  const auto number = [&](const DimCut &each) { return build.size(static_cast<int64_t>(each.dim)); };
  return build.call(compute::calleeFor(compute::Kind::Shuffle),
                    {tensor, build.getStringAttr(axis.axis()), number(joined), build.getBoolAttr(joined.cut.isFolded),
                     scattered ? number(*scattered) : build.getUnitAttr(),
                     build.getBoolAttr(scattered && scattered->cut.isFolded), build.getBoolAttr(isOwnData)},
                    dtypeOf(tensor), shape);
}

Value Resharder::stack(Value tensor, bool isOwnData) {
  Sizes shape = sizesOf(tensor);
  shape.insert(shape.begin(), 1);
  return shuffle(build.reshape(build.dense(tensor), shape), {0, {axis.ranks()}}, std::nullopt, isOwnData);
}

Value Resharder::gather(Value own, const Polynomial &elements, const Cut &cut) {
  const Polynomial outer = outerOf(elements, cut);
  const Value part = build.reshape(own, {outer, axis.sizeOf(cut), cut.inner});
  if (areFew(outer))
    return shuffle(part, {1, cut}, std::nullopt);
  const Value joined = shuffle(build.dense(build.permute(part, {1, 0, 2})), {0, cut}, std::nullopt);
  return build.dense(build.permute(joined, {1, 0, 2}));
}

// The terms travel in their own dtype, and the receiver sums them in the order of the ranks, with one rounding.
Value Resharder::scatter(Value term, const Polynomial &elements, const Cut &cut) {
  const Polynomial outer = outerOf(elements, cut);
  const Value all = build.reshape(term, {1, outer, cut.extent, cut.inner});
  const DimCut ranks{0, {axis.ranks()}};
  const bool isOwnData = axis.axis() == fsdp::kExpertAxis;
  if (areFew(outer))
    return build.sum(shuffle(all, ranks, DimCut{2, cut}, isOwnData), 0);
  const Value terms = shuffle(build.dense(build.permute(all, {0, 2, 1, 3})), ranks, DimCut{1, cut}, isOwnData);
  return build.dense(build.permute(build.sum(terms, 0), {1, 0, 2}));
}

Value Resharder::transpose(Value own, const Polynomial &elements, const Cut &from, const Cut &to) {
  const bool joinsOuter = from.inner.dividedBy(to.period()).has_value();
  const Cut &high = joinsOuter ? from : to;
  const Cut &low = joinsOuter ? to : from;
  const std::optional<Polynomial> between = high.inner.dividedBy(low.period());
  if (!between)
    return regroup(own, elements, from, to);
  const Polynomial outer = outerOf(elements, high);
  Sizes shape = {outer, high.extent, *between, low.extent, low.inner};
  shape[joinsOuter ? 1 : 3] = axis.sizeOf(from);
  const Value part = build.reshape(own, shape);
  if (areFew(outer * axis.sizeOf(high) * *between))
    return shuffle(part, {joinsOuter ? 1U : 3U, from}, DimCut{joinsOuter ? 3U : 1U, to});
  const Value moved = shuffle(build.dense(build.permute(part, {3, 0, 1, 2, 4})), {joinsOuter ? 2U : 0U, from},
                              DimCut{joinsOuter ? 0U : 2U, to});
  return build.dense(build.permute(moved, {1, 2, 3, 0, 4}));
}

Value Resharder::regroup(Value own, const Polynomial &elements, const Cut &from, const Cut &to) {
  for (const Cut &cut : {from, to})
    if (cut.isFolded || cut.extent != axis.ranks() || !elements.asConstant() || !areFew(outerOf(elements, cut)))
      return nullptr;
  Value result = shuffle(build.reshape(own, {outerOf(elements, from), from.inner}), {0, from}, DimCut{0, to});
  result.setType(build.tensorType(dtypeOf(own), {outerOf(elements, to), to.inner}));
  return result;
}

Value Resharder::slice(Value storage, const Polynomial &elements, const Cut &cut) {
  const Value all = build.reshape(storage, {outerOf(elements, cut), cut.extent, cut.inner});
  const auto runs = llvm::map_to_vector(
      axis.runsOf(cut), [&](const Parts::Run &run) { return build.narrow(all, 1, run.first, run.size); });
  if (runs.size() == 1)
    return build.dense(runs[0]);
  const Value joined = build.cat(runs, 1);
  Value(joined).setType(build.tensorType(dtypeOf(all), {outerOf(elements, cut), axis.sizeOf(cut), cut.inner}));
  return joined;
}

Value Resharder::onFirstRank(Value storage, const Polynomial &elements) {
  const Value isLater = build.call("aten.scalar_tensor", {build.size(axis.index()), build.dtype(build.getI1Type())},
                                   build.getI1Type(), {});
  return build.map("aten.masked_fill.Scalar", {build.reshape(storage, {elements}), isLater, build.size(0)});
}

Value Resharder::amongZeros(Value own, const Polynomial &elements, const Cut &cut) {
  const Polynomial outer = outerOf(elements, cut);
  const auto [first, size] = axis.runsOf(cut).front();
  return build.call(
      "aten.constant_pad_nd",
      {build.reshape(own, {outer, size, cut.inner}), build.sizes({0, 0, first, cut.extent - first - size})},
      dtypeOf(own), {outer, cut.extent, cut.inner});
}

bool Resharder::isInSlabs(FlatSymbolRefAttr parameter) const {
  return symbols.lookup<fsdp::ParameterOp>(parameter.getAttr()).getSlabAxis() == axis.axis();
}

void Resharder::copy(Operation *op) {
  IRMapping operands;
  for (const Value operand : op->getOperands())
    if (!operands.contains(operand))
      operands.map(operand, whole(operand));
  Operation *own = build.OpBuilder::clone(*op, operands);
  for (auto [before, after] : llvm::zip_equal(op->getResults(), own->getResults()))
    hold(before, after);
  auto read = dyn_cast<fsdp::ReadParameterOp>(op);
  if (!read || !isInSlabs(read.getParameterAttr()))
    return;
  const compute::TensorType slab = symbols.lookup<fsdp::ParameterOp>(read.getParameter()).getSlabType();
  own->getResult(0).setType(slab.withElementType(read.getType().getElementType()));
  hold(read, own->getResult(0), Sharding::ofSlabs(sizesOf(read), axis.ranks()));
}

compute::CallOp Resharder::copy(compute::CallOp call, ValueRange inputs, TypeRange results) {
  auto own = cast<compute::CallOp>(build.OpBuilder::clone(*call));
  own.getInputsMutable().assign(inputs);
  for (auto [result, type] : llvm::zip_equal(own.getResults(), results))
    result.setType(type);
  return own;
}

void Resharder::copyGradient(fsdp::GradientOp gradient) {
  const Value old = gradient.getValue();
  Sizes shape = sizesOf(old);
  Value own;
  if (isInSlabs(gradient.getParameterAttr())) {
    own = split(old, {0, Cut{shape[0]}.canonical(axis.ranks())});
    shape[0] = symbols.lookup<fsdp::ParameterOp>(gradient.getParameter()).getSlabType().getShape()[0];
    Sizes padding(2 * shape.size());
    padding.back() = shape[0] - sizesOf(own)[0];
    if (padding.back() != 0)
      own = build.call("aten.constant_pad_nd", {own, build.sizes(padding)}, dtypeOf(own), shape);
  } else {
    own = partial(old);
  }
  build.OpBuilder::clone(*gradient)->setOperand(0, own);
}

std::pair<compute::TensorType, Sharding> Resharder::shrink(Value result, const DimCut &split) {
  const Strided seen(result);
  const Cut cut = split.cut.times(seen.strides[split.dim]);
  const Strided own = shrinkView(seen, cut, split.dim, axis.sizeOf(cut));
  return {build.tensorType(dtypeOf(result), own.sizes, own.strides), {Sharding::Kind::Split, cut}};
}

} // namespace fsdpc::partition
