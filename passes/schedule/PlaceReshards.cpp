#include "passes/Builders.h"
#include "passes/Passes.h"
#include "passes/analysis/Aliases.h"

using namespace mlir;

namespace fsdpc {

#define GEN_PASS_DEF_PLACERESHARDS
#include "passes/Passes.h.inc"

namespace {

Operation *positionOf(OpOperand *use, Value whole) {
  return whole.getParentBlock()->findAncestorOpInBlock(*use->getOwner());
}

/// The gathered segments in `function` that are not resharded yet.
SmallVector<Value> findUnreleased(fsdp::FuncOp function) {
  SmallVector<Value> wholes;
  for (auto wait : function.getOps<fsdp::WaitOp>())
    for (const Value whole : wait.getValues())
      if (fsdp::getGatherOf(whole) && llvm::none_of(whole.getUsers(), llvm::IsaPred<fsdp::ReshardOp>))
        wholes.push_back(whole);
  return wholes;
}

bool isGatherBetween(Operation *from, Operation *to) {
  return std::any_of(from->getIterator(), to->getIterator(), llvm::IsaPred<fsdp::AllGatherOp>);
}

/// Gives the uses of `whole` in backward a gather of their own, where that frees memory.
void splitAtBackward(Value whole, Operation *backward) {
  const SmallVector<OpOperand *> uses = getConsumers(whole);
  const auto *firstBackward =
      llvm::find_if(uses, [&](OpOperand *use) { return backward->isBeforeInBlock(positionOf(use, whole)); });
  if (firstBackward == uses.begin() || firstBackward == uses.end())
    return;
  Operation *user = positionOf(*firstBackward, whole);
  if (!isGatherBetween(positionOf(*std::prev(firstBackward), whole), user))
    return;
  OpBuilder builder(user);
  const Value again = createGather(builder, user->getLoc(), {fsdp::getSegmentOf(whole)}, whole.getType()).getResult(0);
  for (OpOperand *use : llvm::make_range(firstBackward, uses.end()))
    rebase(*use, whole, again);
}

void reshardAfterLastUse(Value whole) {
  const SmallVector<OpOperand *> uses = getConsumers(whole);
  Operation *last = uses.empty() ? whole.getDefiningOp() : positionOf(uses.back(), whole);
  OpBuilder builder(last->getContext());
  builder.setInsertionPointAfter(last);
  fsdp::ReshardOp::create(builder, last->getLoc(), whole);
}

struct PlaceReshardsPass : impl::PlaceReshardsBase<PlaceReshardsPass> {
  using Base::Base;

  void runOnOperation() override {
    for (auto function : getOperation().getOps<fsdp::FuncOp>()) {
      auto markers = function.getOps<fsdp::BackwardOp>();
      if (reshardAfterForward && !markers.empty()) {
        for (const Value whole : findUnreleased(function))
          splitAtBackward(whole, *markers.begin());
        eraseDeadOps(function);
      }
      for (const Value whole : findUnreleased(function))
        reshardAfterLastUse(whole);
    }
  }
};

} // namespace
} // namespace fsdpc
