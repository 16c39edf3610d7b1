#include "passes/Passes.h"
#include "passes/analysis/Aliases.h"
#include "passes/analysis/Calls.h"

using namespace mlir;

namespace fsdpc {

#define GEN_PASS_DEF_ACCUMULATEINPLACE
#include "passes/Passes.h.inc"

namespace {

void accumulateInPlace(compute::CallOp call) {
  if ((call.getCallee() != "fsdpc.add_product" && call.getCallee() != "fsdpc.add_rows") || !isPlain(call) ||
      !tensorOf(call, 0) || call.getNumResults() != 1)
    return;
  const Value addend = tensorOf(call, 0);
  const OpResult whole = findWholeResult(addend);
  if (whole && addend.getType() == call.getResult(0).getType() && getConsumers(whole).size() == 1)
    call.setDestination(0, addend);
}

struct AccumulateInPlacePass : impl::AccumulateInPlaceBase<AccumulateInPlacePass> {
  void runOnOperation() override { getOperation().walk(accumulateInPlace); }
};

} // namespace
} // namespace fsdpc
