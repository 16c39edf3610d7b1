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

} // namespace fsdpc
