#include "passes/Builders.h"
#include "passes/Passes.h"
#include "passes/analysis/Aliases.h"
#include "passes/analysis/Calls.h"
#include "passes/analysis/Rules.h"
#include "passes/analysis/Trained.h"
#include "llvm/ADT/MapVector.h"

using namespace mlir;

namespace fsdpc {

#define GEN_PASS_DEF_COMPLETERULES
#include "passes/Passes.h.inc"

namespace {

bool isNarrow(fsdp::ParameterOp parameter) { return fsdp::getGradientType(parameter.getType()) != parameter.getType(); }

template <typename OpT> SmallVector<OpT> findAccesses(fsdp::RuleOp rule, fsdp::Slot slot, uint64_t member) {
  return llvm::filter_to_vector(rule.getOps<OpT>(),
                                [&](OpT op) { return op.getSlot() == slot && op.getMember() == member; });
}

/// Where a weight is not its master's rounding, because it is new or the user wrote it, the weight counts. So nothing
/// has to keep the two in step.
void workOnMaster(fsdp::RuleOp rule, uint64_t member, compute::TensorType stored) {
  const compute::TensorType wide = fsdp::getGradientType(stored);
  ImplicitLocOpBuilder builder(rule.getLoc(), rule.getContext());
  const StringAttr key = builder.getStringAttr(kMasterKey);
  const auto cast = [&](Value tensor, compute::TensorType type) {
    return createCast(builder, rule.getLoc(), tensor, type).getResult(0);
  };
  for (auto get : findAccesses<fsdp::GetOp>(rule, fsdp::Slot::Weights, member)) {
    if (get.getType() != wide)
      continue;
    builder.setInsertionPoint(get);
    const Value weights = fsdp::GetOp::create(builder, stored, fsdp::Slot::Weights, nullptr, member, nullptr);
    const Value master = fsdp::GetOp::create(builder, wide, fsdp::Slot::State, key, member, nullptr);
    const Value widened = cast(weights, wide);
    const Value isCurrent =
        compute::CallOp::create(builder, "aten.eq.Tensor", ValueRange{cast(cast(master, stored), wide), widened},
                                wide.withElementType(builder.getI1Type()))
            .getResult(0);
    get.replaceAllUsesWith(
        compute::CallOp::create(builder, "aten.where.self", ValueRange{isCurrent, master, widened}, wide).getResult(0));
  }
  for (auto set : findAccesses<fsdp::SetOp>(rule, fsdp::Slot::Weights, member)) {
    if (set.getValue().getType() != wide)
      continue;
    builder.setInsertionPoint(set);
    fsdp::SetOp::create(builder, fsdp::Slot::State, key, member, nullptr, set.getValue());
    set.getValueMutable().set(cast(set.getValue(), stored));
  }
}

void writeRounded(fsdp::RuleOp rule, uint64_t member) {
  if (!findAccesses<fsdp::SetOp>(rule, fsdp::Slot::Rounded, member).empty())
    return;
  for (auto set : findAccesses<fsdp::SetOp>(rule, fsdp::Slot::Weights, member)) {
    ImplicitLocOpBuilder builder(set.getLoc(), set);
    const compute::TensorType type = compute::typeOf(set.getValue()).withElementType(builder.getBF16Type());
    fsdp::SetOp::create(builder, fsdp::Slot::Rounded, nullptr, member, nullptr,
                        createCast(builder, set.getLoc(), set.getValue(), type).getResult(0));
  }
}

class RuleCompleter {
public:
  RuleCompleter(ModuleOp module, const Layout &layout) : module(module), layout(layout), symbols(module) {
    trained.insert_range(findTrained(module));
  }

  LogicalResult run() {
    const bool evaluates =
        llvm::any_of(module.getOps<fsdp::FuncOp>(), [](fsdp::FuncOp f) { return f.getEvaluation(); });
    for (auto rule : llvm::to_vector(module.getOps<fsdp::RuleOp>())) {
      if (failed(declareMasters(rule)) || (!evaluates && failed(specialize(rule))))
        return failure();
      rule.erase();
    }
    for (auto state : module.getOps<fsdp::StateOp>())
      state.setSplitAttr(layout.splitOf(state, parameterOf(state.getParameterAttr())));
    return verifyRulesComplete(module, layout);
  }

private:
  fsdp::ParameterOp parameterOf(Attribute name) const {
    return symbols.lookup<fsdp::ParameterOp>(cast<FlatSymbolRefAttr>(name).getAttr());
  }

  /// Also for frozen parameters, whose state may be loaded.
  LogicalResult declareMasters(fsdp::RuleOp rule) {
    OpBuilder builder(rule.getContext());
    const auto usesKey = [](auto op) { return op.getSlot() == fsdp::Slot::State && op.getKey() == kMasterKey; };
    const auto readsWide = [](fsdp::GetOp get) { return get.getSlot() == fsdp::Slot::Weights && dtypeOf(get).isF32(); };
    for (const ArrayAttr members : rule.getApplications().getAsRange<ArrayAttr>()) {
      for (const auto name : members.getAsRange<FlatSymbolRefAttr>()) {
        fsdp::ParameterOp parameter = parameterOf(name);
        if (!isNarrow(parameter))
          continue;
        if (llvm::any_of(rule.getOps<fsdp::SetOp>(), usesKey) && llvm::any_of(rule.getOps<fsdp::GetOp>(), readsWide))
          return rule.emitOpError("keeps the state '")
                 << kMasterKey << "', which is the key of the float32 values of " << name;
        if (const StringAttr symbol = fsdp::StateOp::symbolFor(name, kMasterKey); symbols.lookup(symbol) == nullptr)
          symbols.insert(fsdp::StateOp::create(builder, parameter.getLoc(), symbol, kMasterKey, name.getValue(),
                                               fsdp::getGradientType(parameter.getType()), false, false, nullptr),
                         rule->getIterator());
      }
    }
    return success();
  }

  /// Writes a copy of the rule for each way in which the members of its applications are stored.
  LogicalResult specialize(fsdp::RuleOp rule) {
    OpBuilder builder(rule);
    llvm::MapVector<Attribute, SmallVector<Attribute>> alike;
    for (const ArrayAttr members : rule.getApplications().getAsRange<ArrayAttr>()) {
      const auto isFrozen = [&](Attribute name) { return !trained.contains(parameterOf(name)); };
      if (!members.empty() && llvm::all_of(members, isFrozen))
        continue;
      if (const auto *frozen = llvm::find_if(members, isFrozen); frozen != members.end())
        return emitError(rule.getLoc()) << "the optimizer updates " << members.size() << " parameters together, but '"
                                        << parameterOf(*frozen).getSymName()
                                        << "' among them gets no gradient; freeze it before the export";
      SmallVector<Attribute> storage;
      for (const auto name : members.getAsRange<FlatSymbolRefAttr>())
        storage.append(
            {parameterOf(name).getTypeAttr(), builder.getBoolAttr(layout.lookup(name).segment.getRounded())});
      alike[builder.getArrayAttr(storage)].push_back(members);
    }
    for (const auto &[storage, applications] : alike) {
      auto copy = cast<fsdp::RuleOp>(builder.clone(*rule));
      copy.setApplicationsAttr(builder.getArrayAttr(applications));
      for (auto [member, name] : llvm::enumerate(cast<ArrayAttr>(applications[0]).getAsRange<FlatSymbolRefAttr>())) {
        if (isNarrow(parameterOf(name)))
          workOnMaster(copy, member, parameterOf(name).getType());
        if (layout.lookup(name).segment.getRounded())
          writeRounded(copy, member);
      }
      eraseDeadOps(copy);
    }
    return success();
  }

  ModuleOp module;
  const Layout &layout;
  SymbolTable symbols;
  DenseSet<fsdp::ParameterOp> trained;
};

struct CompleteRulesPass : impl::CompleteRulesBase<CompleteRulesPass> {
  void runOnOperation() override {
    const Layout layout(getOperation());
    if (failed(layout.verifyComplete()) || failed(RuleCompleter(getOperation(), layout).run()))
      signalPassFailure();
  }
};

} // namespace
} // namespace fsdpc
