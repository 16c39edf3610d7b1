#include "mlir/IR/Verifier.h"
#include "passes/Passes.h"
#include "passes/analysis/Rules.h"
#include "passes/verify/Checks.h"

using namespace mlir;

namespace fsdpc {

#define GEN_PASS_DEF_VERIFYSCHEDULE
#include "passes/Passes.h.inc"

namespace {

LogicalResult verifySchedule(ModuleOp module) {
  const Layout layout(module);
  if (failed(layout.verifyComplete()))
    return failure();
  const fsdp::MeshOp mesh = layout.getMesh();
  const bool needsFunctions = hasRulesWithoutKernel(module);
  const Spaces spaces(module);
  Reductions reduced;
  llvm::StringMap<int64_t> arenaBytes;
  for (auto function : module.getOps<fsdp::FuncOp>())
    if (failed(verifyUniform(function)) || failed(verifyWaits(function, layout)) || failed(verifyReshards(function)) ||
        failed(verifyGradients(function, reduced)) || failed(verifyResidentWeights(function, mesh)) ||
        failed(verifyEarlyUpdates(function, mesh, needsFunctions)) || failed(verifyModes(function, mesh)) ||
        failed(verifySpaces(function, spaces)) || failed(verifyOverwrites(function)) ||
        failed(verifyPlacement(function)) || failed(verifyFrames(function, arenaBytes)))
      return failure();
  return success(succeeded(verifyApplied(module, reduced)) && succeeded(verifyResults(module)) &&
                 succeeded(verifyUpdate(module, layout)));
}

struct VerifySchedulePass : impl::VerifyScheduleBase<VerifySchedulePass> {
  void runOnOperation() override {
    if (failed(verify(getOperation())) || failed(verifySchedule(getOperation())))
      signalPassFailure();
    markAllAnalysesPreserved();
  }
};

} // namespace
} // namespace fsdpc
