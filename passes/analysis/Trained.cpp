#include "passes/analysis/Trained.h"

using namespace mlir;

namespace fsdpc {

SmallVector<fsdp::ParameterOp> findTrained(ModuleOp module) {
  DenseSet<StringAttr> withGradient;
  module.walk([&](fsdp::GradientOp gradient) { withGradient.insert(gradient.getParameterAttr().getAttr()); });
  SmallVector<fsdp::ParameterOp> trained;
  for (auto parameter : module.getOps<fsdp::ParameterOp>())
    if (!parameter.getFrozen() && withGradient.contains(parameter.getSymNameAttr()))
      trained.push_back(parameter);
  return trained;
}

SmallVector<fsdp::ParameterOp> findTrainedByMuon(ModuleOp module) {
  const SmallVector<fsdp::Group> groups = fsdp::getGroups(module);
  SmallVector<fsdp::ParameterOp> matrices = findTrained(module);
  llvm::erase_if(matrices, [&](fsdp::ParameterOp parameter) {
    const uint64_t group = parameter.getGroup().value_or(groups.size());
    return group >= groups.size() || groups[group].algorithm != fsdp::Algorithm::Muon ||
           parameter.getType().getNumElements() == 0;
  });
  return matrices;
}

} // namespace fsdpc
