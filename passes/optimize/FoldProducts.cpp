#include "passes/Passes.h"
#include "passes/analysis/Aliases.h"
#include "passes/analysis/Calls.h"
#include "passes/analysis/Indexing.h"

using namespace mlir;

namespace fsdpc {

#define GEN_PASS_DEF_FOLDPRODUCTS
#include "passes/Passes.h.inc"

namespace {

/// Only among neighbours: further apart, one copy would have to be kept in between.
void shareCasts(fsdp::FuncOp function) {
  constexpr size_t kWindow = 6;
  SmallVector<compute::CallOp> recent;
  for (auto call : function.getOps<compute::CallOp>()) {
    const auto isSame = [&](compute::CallOp other) {
      return other.getCallee() == call.getCallee() && isPlain(other) &&
             llvm::equal(other.getInputs(), call.getInputs()) &&
             llvm::equal(other.getResultTypes(), call.getResultTypes());
    };
    const auto window = ArrayRef(recent).take_back(kWindow);
    const auto *same =
        call.getCallee() == "aten._to_copy" && isPlain(call) ? llvm::find_if(window, isSame) : window.end();
    if (same != window.end())
      call->replaceAllUsesWith(*same);
    else
      recent.push_back(call);
  }
}

compute::CallOp findSoleProducer(Value tensor, StringRef callee) {
  auto call = findProducer(tensor, callee);
  return call && getConsumers(call.getResult(0)).size() == 1 ? call : nullptr;
}

void widenProduct(compute::CallOp cast) {
  const Value wide = cast.getResult(0);
  auto product = findSoleProducer(cast.getInputs()[0], "aten.mm");
  const SmallVector<OpOperand *> uses = getConsumers(wide);
  if (!product || !dtypeOf(product.getResult(0)).isBF16() || !dtypeOf(wide).isF32() || !findWholeResult(wide) ||
      uses.size() != 1 || !isa<fsdp::GradientOp>(uses[0]->getOwner()))
    return;
  OpBuilder builder(product);
  const Type type = compute::typeOf(product.getResult(0)).withElementType(dtypeOf(wide));
  const Value result =
      compute::CallOp::create(builder, product.getLoc(), "fsdpc.product", product.getInputs(), type).getResult(0);
  cast.getResult(0).replaceAllUsesWith(createView(builder, result, wide.getType()));
}

void foldSum(compute::CallOp sum) {
  const Value result = sum.getResult(0);
  const auto isWhole = [&](Value addend) {
    const OpResult whole = findWholeResult(addend);
    return whole && dtypeOf(addend).isF32() && sizesOf(addend) == sizesOf(result) && getConsumers(whole).size() == 1;
  };
  if (sum.getArguments().size() != 2 || sum.getInputs().size() != 2 || !isWhole(sum.getInputs()[0]) ||
      !isWhole(sum.getInputs()[1]) || !findWholeResult(result))
    return;
  Value earlier = sum.getInputs()[0];
  Value later = sum.getInputs()[1];
  if (!findWholeResult(earlier).getOwner()->isBeforeInBlock(findWholeResult(later).getOwner()))
    std::swap(earlier, later);
  auto term = cast<compute::CallOp>(findWholeResult(later).getOwner());
  // Its arguments are (gradient, indices, rows, padding index, whether it scales by frequency).
  const bool isRows = term.getCallee() == "aten.embedding_dense_backward" && integerOf(argumentOf(term, 4)) == 0;
  if (!isPlain(term) || (!isRows && term.getCallee() != "aten.mm"))
    return;
  OpBuilder builder(term);
  const Type type = term.getResult(0).getType();
  SmallVector<CallArgument> arguments = {createView(builder, findWholeResult(earlier), type), term.getInputs()[0],
                                         term.getInputs()[1]};
  if (isRows)
    arguments.push_back(argumentOf(term, 3));
  auto folded = createCall(builder, term.getLoc(), isRows ? "fsdpc.add_rows" : "fsdpc.add_product", arguments, type);
  sum.getResult(0).replaceAllUsesWith(createView(builder, folded.getResult(0), result.getType()));
  sum.erase();
}

struct FoldProductsPass : impl::FoldProductsBase<FoldProductsPass> {
  void runOnOperation() override {
    for (auto function : getOperation().getOps<fsdp::FuncOp>()) {
      shareCasts(function);
      eraseDeadOps(function);
      for (auto call : llvm::to_vector(function.getOps<compute::CallOp>())) {
        if (!isPlain(call) || call.getNumResults() != 1 || call.getInputs().empty())
          continue;
        if (call.getCallee() == "aten._to_copy")
          widenProduct(call);
        else if (call.getCallee() == "aten.add.Tensor")
          foldSum(call);
      }
      eraseDeadOps(function);
    }
  }
};

} // namespace
} // namespace fsdpc
