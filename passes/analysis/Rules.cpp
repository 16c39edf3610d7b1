#include "passes/analysis/Rules.h"

#include "passes/analysis/Aliases.h"
#include "passes/analysis/Trained.h"

#include <set>

using namespace mlir;

namespace fsdpc {
namespace {

std::set<fsdp::Place> findWritten(fsdp::RuleOp rule) {
  std::set<fsdp::Place> written;
  for (Operation &op : *rule.getBody()) {
    if (auto set = dyn_cast<fsdp::SetOp>(op))
      written.insert(set.getPlace());
    for (const std::optional<fsdp::Place> &place : fsdp::getMovedPlaces(&op, /*isWritten=*/true))
      written.insert(place.value_or(fsdp::Place()));
  }
  return written;
}

constexpr StringLiteral kRemedy = "; run --fsdp-complete-rules first";

} // namespace

bool isOnTensors(Operation *op) {
  return isa<compute::CallOp>(op) || llvm::any_of(op->getResultTypes(), llvm::IsaPred<compute::TensorType>) ||
         llvm::any_of(op->getOperandTypes(), llvm::IsaPred<compute::TensorType>);
}

bool hasWorkOnTensors(fsdp::RuleOp rule) {
  return llvm::any_of(*rule.getBody(), [](Operation &op) { return isOnTensors(&op); });
}

bool hasRulesWithoutKernel(ModuleOp module) {
  return llvm::any_of(module.getOps<fsdp::RuleOp>(), [](fsdp::RuleOp rule) {
    return hasWorkOnTensors(rule) || !rule.getOps<fsdp::DelegateOp>().empty();
  });
}

LogicalResult verifyRulesComplete(ModuleOp module, const Layout &layout) {
  if (auto format = fsdp::findDeclaration<fsdp::FormatOp>(module); format && format.getVersion() < fsdp::kFormatVersion)
    return format.emitOpError("is older than the rules; run --fsdp-upgrade-format first");
  const SymbolTable symbols(module);
  for (auto state : module.getOps<fsdp::StateOp>())
    if (state.getSplitAttr() != layout.splitOf(state, symbols.lookup<fsdp::ParameterOp>(state.getParameter())))
      return state.emitOpError("is not split as its parameter's layout demands") << kRemedy;

  DenseSet<fsdp::ParameterOp> trained;
  trained.insert_range(findTrained(module));
  for (auto rule : module.getOps<fsdp::RuleOp>()) {
    const std::set<fsdp::Place> written = findWritten(rule);
    for (const ArrayAttr members : rule.getApplications().getAsRange<ArrayAttr>()) {
      for (auto [member, name] : llvm::enumerate(members.getAsRange<FlatSymbolRefAttr>())) {
        auto parameter = symbols.lookup<fsdp::ParameterOp>(name.getAttr());
        if (!trained.contains(parameter))
          return rule.emitOpError("is for ") << name << ", which gets no gradient" << kRemedy;
        const bool writesWeights = written.contains({fsdp::Slot::Weights, "", member});
        if (written.contains({fsdp::Slot::Rounded, "", member}) !=
            (writesWeights && layout.lookup(name).segment.getRounded()))
          return rule.emitOpError("must write a rounded copy of ")
                 << name << " if, and only if, it writes weights that have one" << kRemedy;
        if (writesWeights && fsdp::getGradientType(parameter.getType()) != parameter.getType() &&
            !written.contains({fsdp::Slot::State, kMasterKey, member}))
          return rule.emitOpError("writes the 16 bits of ") << name << " without a master" << kRemedy;
      }
    }
  }
  return success();
}

bool writesArgument(fsdp::FuncOp function, unsigned number) {
  return llvm::any_of(getConsumers(function.getBody()->getArgument(number)), [](OpOperand *use) {
    auto call = dyn_cast<compute::CallOp>(use->getOwner());
    return call ? use->getOperandNumber() >= call.getInputs().size()
                : isa<fsdp::StoreOp>(use->getOwner()) && use->getOperandNumber() == 1;
  });
}

} // namespace fsdpc
