#include "passes/Passes.h"

using namespace mlir;

namespace fsdpc {

#define GEN_PASS_DEF_KEEPROUNDED
#include "passes/Passes.h.inc"

namespace {

struct KeepRoundedPass : impl::KeepRoundedBase<KeepRoundedPass> {
  void runOnOperation() override {
    const SymbolTable symbols(getOperation());
    const fsdp::Precision precision = fsdp::getDefaultPrecision(getOperation());
    const auto isRounded = [&](FlatSymbolRefAttr name) {
      return symbols.lookup<fsdp::ParameterOp>(name.getAttr()).isRoundedIn(precision);
    };
    for (auto segment : getOperation().getOps<fsdp::SegmentOp>())
      if (!segment.getParameters().empty() &&
          llvm::all_of(segment.getParameters().getAsRange<FlatSymbolRefAttr>(), isRounded))
        segment.setRounded(true);
  }
};

} // namespace
} // namespace fsdpc
