#include "passes/Passes.h"
#include "passes/partition/SplitCalls.h"

using namespace mlir;

namespace fsdpc::partition {

void drawApart(compute::CallOp call, const Polynomial &index, int64_t count) {
  if (!call.getRandomKeyAttr())
    return;
  const auto earlier = call->getAttrOfType<compute::SizeAttr>(kRandomOffsetAttribute);
  const Polynomial offset = (earlier ? Polynomial(earlier.getExpr()) * count : Polynomial()) + index;
  call->setDiscardableAttr(kRandomOffsetAttribute,
                           compute::SizeAttr::get(call.getContext(), offset.toExpr(call.getContext())));
}

compute::AnyAttentionOp KeyPassing::attendForRun(compute::AnyAttentionOp attention, const Choice &choice, size_t run) {
  Emitter &build = resharder.emitter();
  Parts &parts = resharder.parts();
  const SmallVector<Parts::Run, 2> runs = parts.runsOf(choice.cut);
  const Polynomial first = runs[run].first * choice.cut.inner;
  const Polynomial count = runs[run].size * choice.cut.inner;
  const Polynomial firstInPart = run == 0 ? Polynomial() : runs[0].size * choice.cut.inner;

  OpOperand *state = attention.findOperand("state");
  SmallVector<Value> inputs;
  for (OpOperand &use : attention.getInputsMutable()) {
    const Port &port = choice.loop.ports[use.getOperandNumber()];
    if (&use == state || &use == attention.findOperand("logsumexp"))
      inputs.push_back(forwards[state->get().getDefiningOp()][run].getResult(&use == state ? 2 : 1));
    else if (port.role == Port::Role::Along)
      inputs.push_back(build.narrow(resharder.split(use.get(), port.split(choice.cut)), 2, firstInPart, count));
    else if (&use == attention.findOperand("mask") || &use == attention.findOperand("query_groups"))
      inputs.push_back(build.narrow(resharder.whole(use.get()), sizesOf(use.get()).size() == 2 ? 1 : 2, first, count));
    else
      inputs.push_back(resharder.whole(use.get()));
  }
  SmallVector<Type> types(attention.getResultTypes());
  for (const size_t result : llvm::seq(attention.isBackward() ? 1 : 2)) {
    Sizes shape = sizesOf(attention.getResult(result));
    shape[2] = count;
    // The kernels write a token's heads side by side.
    types[result] = result == 0 ? build.tensorType(dtypeOf(attention.getResult(0)), shape,
                                                   {count * shape[1] * shape[3], shape[3], shape[1] * shape[3], 1})
                                : build.tensorType(build.getF32Type(), shape);
  }
  auto own = cast<compute::AnyAttentionOp>(*resharder.copy(attention, inputs, types));
  drawApart(own, (parts.index() * 2) + static_cast<int64_t>(run), 2 * parts.ranks());

  // Causality and the window count from the first query, which now is a later one.
  compute::Visibility seen = own.getVisibility();
  const auto moved = [&](AffineExpr side, int64_t sign) {
    return side ? (Polynomial(side) + (first * sign)).toExpr(own.getContext()) : nullptr;
  };
  if (std::exchange(seen.isCausal, false))
    seen.after = seen.after && (Polynomial(seen.after) * -1).isNonNegative(parts.bounds())
                     ? seen.after
                     : build.getAffineConstantExpr(0);
  seen.before = moved(seen.before, -1);
  seen.after = moved(seen.after, 1);
  own.setVisibility(seen);
  return own;
}

LogicalResult KeyPassing::split(compute::AnyAttentionOp attention, const Choice &choice) {
  Emitter &build = resharder.emitter();
  OpOperand *state = attention.findOperand("state");
  if (choice.cut.period() != choice.loop.size || (state != nullptr && !forwards.contains(state->get().getDefiningOp())))
    return attention.emitOpError("can only have all its queries split, and in backward as in forward");
  SmallVector<compute::CallOp, 2> calls;
  for (const size_t run : llvm::seq<size_t>(choice.cut.isFolded ? 2 : 1))
    calls.push_back(attendForRun(attention, choice, run));

  const auto ofRuns = [&](unsigned result, ArrayRef<size_t> order) {
    return llvm::map_to_vector(calls,
                               [&](compute::CallOp call) { return build.permute(call.getResult(result), order); });
  };
  // The first result is joined in the order of the old one's storage.
  const auto [type, sharding] = resharder.shrink(attention.getResult(0), {2, choice.cut});
  const Strided old(attention.getResult(0));
  SmallVector<size_t> order = findDenseOrder(old).value_or(SmallVector<size_t>());
  for (size_t dim = 0; dim < old.sizes.size(); ++dim)
    if (old.sizes[dim] == 1)
      order.insert(order.begin(), dim);
  const size_t tokens = llvm::find(order, 2) - order.begin();
  Value joined = build.dense(build.cat(ofRuns(0, order), tokens));
  if (calls.size() > 1)
    joined.setType(build.tensorType(type.getElementType(), llvm::map_to_vector(order, [&](size_t dim) {
                                      return Polynomial(type.getSizes()[dim]);
                                    })));
  resharder.hold(attention.getResult(0), joined, sharding);
  if (state == nullptr) {
    forwards[attention] = calls;
    return success();
  }
  for (const unsigned result : {1, 2}) {
    Value sum = calls[0].getResult(result);
    if (calls.size() > 1)
      sum =
          compute::CallOp::create(build, "aten.add.Tensor", ValueRange{sum, calls[1].getResult(result)}, sum.getType())
              .getResult(0);
    resharder.hold(attention.getResult(result), sum, {Sharding::Kind::Partial});
  }
  return success();
}

} // namespace fsdpc::partition
