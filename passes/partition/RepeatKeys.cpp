#include "passes/Passes.h"
#include "passes/analysis/Aliases.h"
#include "passes/partition/Emitter.h"

using namespace mlir;

namespace fsdpc {

#define GEN_PASS_DEF_REPEATKEYS
#include "passes/Passes.h.inc"

namespace {

/// How often each head of keys must be repeated for the ranks to have equally many; or 1.
int64_t countRepeats(compute::AnyAttentionOp attention, int64_t ranks) {
  const int64_t queryHeads = sizesOf(attention.getQuery())[1].asConstant().value_or(0);
  const int64_t keyHeads = sizesOf(attention.getKey())[1].asConstant().value_or(0);
  return !attention.getConditionAttr() && keyHeads > 0 && queryHeads > 0 && queryHeads % ranks == 0
             ? ranks / std::gcd(ranks, keyHeads)
             : 1;
}

/// Both passes index the heads of [batch, tokens, heads, width].
constexpr std::array<size_t, 4> kSwapHeadsAndTokens = {0, 2, 1, 3};

void repeatKeys(compute::AnyAttentionOp attention, int64_t repeats, DenseMap<Value, Value> &repeated) {
  partition::Emitter build(attention.getLoc(), attention);
  const Polynomial heads = sizesOf(attention.getKey())[1] * repeats;
  const Value numbers =
      build.call("aten.arange", {build.size(heads), build.dtype(build.getI64Type())}, build.getI64Type(), {heads});
  const Value sources = build.map("aten.floor_divide", {numbers, build.size(repeats)});
  for (OpOperand *operand : attention.getKeyAndValue()) {
    Value &copy = repeated[operand->get()];
    if (!copy) {
      const Value given = build.permute(operand->get(), kSwapHeadsAndTokens);
      Sizes shape = sizesOf(given);
      shape[2] = heads;
      copy = build.permute(build.call("aten.index_select", {given, build.size(2), sources}, dtypeOf(given), shape),
                           kSwapHeadsAndTokens);
    }
    operand->set(copy);
  }
  if (!attention.isBackward())
    return;
  build.setInsertionPointAfter(attention);
  for (Value gradient : attention.getResults().drop_front()) {
    const Sizes old = sizesOf(gradient);
    const Sizes shape = {old[0], old[2], old[1], old[3]};
    const SmallVector<OpOperand *> uses = llvm::to_vector(llvm::make_pointer_range(gradient.getUses()));
    const Type oldType = gradient.getType();
    gradient.setType(build.tensorType(dtypeOf(gradient), {old[0], heads, old[2], old[3]},
                                      {old[2] * heads * old[3], old[3], heads * old[3], 1}));
    const Value zeros =
        build.call("aten.zeros", {build.sizes(shape), build.dtype(dtypeOf(gradient))}, dtypeOf(gradient), shape);
    const Value sum =
        build.map("aten.index_add", {zeros, build.size(2), sources, build.permute(gradient, kSwapHeadsAndTokens)});
    for (const Value seen = createView(build, sum, oldType); OpOperand *use : uses)
      use->set(seen);
  }
}

struct RepeatKeysPass : impl::RepeatKeysBase<RepeatKeysPass> {
  void runOnOperation() override {
    auto mesh = fsdp::findDeclaration<fsdp::MeshOp>(getOperation());
    for (auto function : getOperation().getOps<fsdp::FuncOp>()) {
      DenseMap<Value, Value> repeated;
      for (auto attention : llvm::to_vector(function.getOps<compute::AnyAttentionOp>()))
        if (const int64_t repeats = mesh ? countRepeats(attention, mesh.getSize(fsdp::kTensorAxis)) : 1; repeats > 1)
          repeatKeys(attention, repeats, repeated);
      eraseDeadOps(function);
    }
  }
};

} // namespace
} // namespace fsdpc
