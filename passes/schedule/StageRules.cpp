#include "passes/Passes.h"
#include "passes/analysis/Rules.h"
#include "passes/analysis/Spaces.h"

using namespace mlir;

namespace fsdpc {

#define GEN_PASS_DEF_STAGERULES
#include "passes/Passes.h.inc"

namespace {

int64_t stagedBytesOf(Value tensor) { return planner::aligned(fsdp::countBytes(tensor.getType())); }

void copyAndWait(ImplicitLocOpBuilder &builder, ValueRange sources, ValueRange targets) {
  if (!sources.empty())
    fsdp::WaitOp::create(builder, fsdp::CopyOp::create(builder, fsdp::PendingType::get(builder.getContext(), {}),
                                                       sources, targets, nullptr, nullptr, nullptr)
                                      .getPending());
}

/// Every operand is copied in, even one that is only written, since the invocation may do nothing in a step.
void stage(fsdp::InvokeOp invoke, fsdp::FuncOp callee, Value scratch, const Spaces &spaces) {
  ImplicitLocOpBuilder builder(invoke.getLoc(), invoke);
  std::array<SmallVector<Value>, 2> read;
  std::array<SmallVector<Value>, 2> written;
  int64_t offsetBytes = 0;
  for (OpOperand &operand : invoke.getTensorsMutable()) {
    const Value stored = operand.get();
    if (!spaces.isOffloaded(stored))
      continue;
    const AffineExpr offset = builder.getAffineConstantExpr(offsetBytes / compute::typeOf(stored).getElementBytes());
    operand.set(
        compute::ViewOp::create(builder, stored.getType(), scratch, builder.getAttr<compute::SizeAttr>(offset)));
    offsetBytes += stagedBytesOf(stored);
    read[0].push_back(stored);
    read[1].push_back(operand.get());
    if (writesArgument(callee, operand.getOperandNumber())) {
      written[0].push_back(operand.get());
      written[1].push_back(stored);
    }
  }
  copyAndWait(builder, read[0], read[1]);
  builder.setInsertionPointAfter(invoke);
  copyAndWait(builder, written[0], written[1]);
}

struct StageRulesPass : impl::StageRulesBase<StageRulesPass> {
  void runOnOperation() override {
    const Spaces spaces(getOperation());
    llvm::StringMap<fsdp::FuncOp> functions;
    for (auto function : getOperation().getOps<fsdp::FuncOp>()) {
      functions[function.getName()] = function;
      const auto invokes = llvm::to_vector(function.getOps<fsdp::InvokeOp>());
      int64_t bytes = 0;
      for (auto invoke : invokes) {
        int64_t own = 0;
        for (const Value tensor : invoke.getTensors())
          own += spaces.isOffloaded(tensor) ? stagedBytesOf(tensor) : 0;
        bytes = std::max(bytes, own);
      }
      if (bytes == 0)
        continue;
      auto builder = OpBuilder::atBlockBegin(function.getBody());
      const Value scratch =
          fsdp::ScratchOp::create(builder, function.getLoc(), compute::TensorType::get(builder.getI8Type(), {bytes}),
                                  nullptr, fsdp::Space::Device, /*exclusive=*/true);
      for (auto invoke : invokes)
        stage(invoke, functions.lookup(invoke.getCallee()), scratch, spaces);
    }
  }
};

} // namespace
} // namespace fsdpc
