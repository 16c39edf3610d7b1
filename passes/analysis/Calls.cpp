#include "passes/analysis/Calls.h"

#include "passes/analysis/Indexing.h"

using namespace mlir;

namespace fsdpc {
namespace {

bool isRowMajor(const Strided &tensor) {
  const auto order = findDenseOrder(tensor);
  return order && llvm::is_sorted(*order);
}

} // namespace

bool isPlain(compute::CallOp call) {
  // These cannot fail, so their condition only saves time, and a rewrite may drop it.
  const bool needsCondition = call.getConditionAttr() && !isa<compute::MatmulOp, compute::AnyAttentionOp>(*call);
  return call.getDestinations().empty() && !call.getOffsetsAttr() && !call.getRandomKeyAttr() && !call.getBindsAttr() &&
         !needsCondition;
}

OpResult findWholeResult(Value tensor) {
  const Strided seen(tensor);
  if (!seen.base.getDefiningOp<compute::CallOp>() || seen.offset != 0)
    return nullptr;
  const Strided whole(seen.base);
  return isRowMajor(seen) && isRowMajor(whole) && productOf(seen.sizes) == productOf(whole.sizes)
             ? cast<OpResult>(seen.base)
             : nullptr;
}

Value createView(OpBuilder &builder, Value tensor, Type type) {
  return tensor.getType() == type ? tensor
                                  : Value(compute::ViewOp::create(builder, tensor.getLoc(), type, tensor, nullptr));
}

bool isCollectiveCall(compute::CallOp call) { return isa<compute::ShuffleCallOp, compute::DispatchCallOp>(*call); }

} // namespace fsdpc
