#include "passes/Passes.h"
#include "passes/analysis/Layout.h"
#include "passes/analysis/Spaces.h"

using namespace mlir;

namespace fsdpc {

#define GEN_PASS_DEF_OFFLOADSEGMENTS
#include "passes/Passes.h.inc"

namespace {

struct OffloadSegmentsPass : impl::OffloadSegmentsBase<OffloadSegmentsPass> {
  using Base::Base;

  LogicalResult offload() {
    ModuleOp module = getOperation();
    const Layout layout(module);
    if (failed(layout.verifyComplete()))
      return failure();
    llvm::Expected<OffloadTargets> targets = OffloadTargets::parse(offloadTo);
    if (!targets)
      return reportRefusal(getContext(), targets.takeError());
    if (!targets->spaces.empty())
      module->setAttr(kOffloadFolderAttribute, StringAttr::get(&getContext(), targets->folder));

    const bool isResident = layout.getMesh().getResident();
    if (allWeights && !targets->spaces.empty() && !isResident)
      for (auto segment : module.getOps<fsdp::SegmentOp>())
        segment.setWeightsIn(targets->spaces.back());
    for (auto parameter : module.getOps<fsdp::ParameterOp>()) {
      if (!parameter->hasAttr(kOffloadedAttribute))
        continue;
      if (isResident)
        return parameter.emitOpError("is offloaded, but the strategy keeps its weights whole on the device");
      fsdp::SegmentOp segment = layout.lookup(parameter.getSymNameAttr()).segment;
      segment.setWeightsIn(fsdp::Space::Host);
      segment.setGradientIn(fsdp::Space::Host);
    }
    return success();
  }

  void runOnOperation() override {
    if (failed(offload()))
      signalPassFailure();
  }
};

} // namespace
} // namespace fsdpc
