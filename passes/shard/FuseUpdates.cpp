#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/MemRef/IR/MemRef.h"
#include "passes/Passes.h"
#include "passes/kernels/ElementwiseRule.h"

using namespace mlir;

namespace fsdpc {

#define GEN_PASS_DEF_FUSEUPDATES
#include "passes/Passes.h.inc"

namespace {

void replaceByMap(fsdp::RuleOp rule, const ElementwiseRule &work, StringAttr kernel) {
  auto builder = OpBuilder::atBlockEnd(rule.getBody());
  SmallVector<StringRef> reads;
  for (const ElementwiseRule::Tensor &tensor : work.tensors)
    if (tensor.isRead)
      reads.push_back(tensor.name);
  const auto writes = llvm::map_to_vector(
      work.sets, [&](fsdp::SetOp set) -> Attribute { return builder.getStringAttr(set.getPlace().name()); });
  fsdp::MapOp::create(builder, rule.getLoc(), kernel, work.numbers.getArrayRef(), builder.getStrArrayAttr(reads),
                      builder.getArrayAttr(writes));
  const auto isTensor = llvm::IsaPred<compute::TensorType>;
  for (Operation &op : llvm::make_early_inc_range(llvm::reverse(*rule.getBody())))
    if (llvm::any_of(op.getOperandTypes(), isTensor) || llvm::any_of(op.getResultTypes(), isTensor))
      op.erase();
}

struct FuseUpdatesPass : impl::FuseUpdatesBase<FuseUpdatesPass> {
  void runOnOperation() override {
    ModuleOp module = getOperation();
    const SymbolTable program(module);
    std::optional<SymbolTable> kernels;
    for (auto rule : module.getOps<fsdp::RuleOp>()) {
      if (const std::optional<ElementwiseRule> work = ElementwiseRule::of(rule, program)) {
        if (!kernels)
          kernels.emplace(findOrAddKernels(module));
        replaceByMap(rule, *work, work->writeKernel(program, targetsCuda(module), *kernels));
      }
    }
  }
};

} // namespace
} // namespace fsdpc
