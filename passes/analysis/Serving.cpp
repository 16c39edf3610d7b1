#include "passes/analysis/Serving.h"

#include "passes/analysis/Aliases.h"

using namespace mlir;

namespace fsdpc {
namespace {

/// The op that has written a tensor last, or null for an argument.
Operation *writerOf(Value tensor) { return skipViews(tensor).getDefiningOp(); }

bool bringsOthersData(Operation *op) {
  auto wait = dyn_cast_if_present<fsdp::WaitOp>(op);
  auto dispatch = wait ? wait.getPending().getDefiningOp<fsdp::DispatchOp>() : nullptr;
  auto shuffle = wait ? wait.getPending().getDefiningOp<fsdp::ShuffleOp>() : nullptr;
  return (dispatch && !dispatch.getGoesBack()) || (shuffle && shuffle.getIdleSendsZeros());
}

} // namespace

DenseSet<Operation *> findServingCalls(fsdp::FuncOp function) {
  DenseSet<Operation *> serving;
  for (auto call : function.getOps<compute::CallOp>())
    if (llvm::any_of(call.getInputs(), [&](Value input) {
          return serving.contains(writerOf(input)) || bringsOthersData(writerOf(input));
        }))
      serving.insert(call);
  for (Operation &op : llvm::reverse(*function.getBody())) {
    auto shuffle = dyn_cast<fsdp::ShuffleOp>(op);
    if (serving.contains(&op) || (shuffle && shuffle.getAxis() == fsdp::kExpertAxis && !shuffle.getIdleSendsZeros()))
      for (const Value operand : op.getOperands())
        if (isa_and_present<compute::CallOp>(writerOf(operand)))
          serving.insert(writerOf(operand));
  }
  return serving;
}

} // namespace fsdpc
