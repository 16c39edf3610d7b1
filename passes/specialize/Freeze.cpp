#include "passes/Passes.h"
#include "llvm/Support/GlobPattern.h"

using namespace mlir;

namespace fsdpc {

#define GEN_PASS_DEF_FREEZE
#include "passes/Passes.h.inc"

namespace {

bool matches(const llvm::GlobPattern &pattern, fsdp::ParameterOp parameter) {
  const ArrayAttr aliases = parameter.getAliasesAttr();
  return pattern.match(parameter.getSymName()) ||
         (aliases &&
          llvm::any_of(aliases.getAsValueRange<StringAttr>(), [&](StringRef name) { return pattern.match(name); }));
}

/// Rules of later steps are checked too, so that a mistake shows before any program is compiled.
LogicalResult apply(const FreezeRule &rule, ModuleOp module, int64_t step) {
  const Location nowhere = UnknownLoc::get(module.getContext());
  llvm::Expected<llvm::GlobPattern> pattern = llvm::GlobPattern::create(rule.pattern);
  if (!pattern)
    return emitError(nowhere) << "the pattern '" << rule.pattern
                              << "' is no glob: " << llvm::toString(pattern.takeError());
  bool isUsed = false;
  for (auto parameter : module.getOps<fsdp::ParameterOp>()) {
    if (parameter.getFrozenModel() || !matches(*pattern, parameter))
      continue;
    isUsed = true;
    if (!rule.freezes && !parameter.getGroup())
      return emitError(nowhere) << "cannot unfreeze '" << parameter.getSymName()
                                << "': it was not in the optimizer when the model was exported";
    // Optimizer state outlasts a freeze.
    if (rule.step > 1 && rule.step <= step && rule.freezes && !parameter.getFrozen())
      parameter->setDiscardableAttr(kHasStateAttribute, UnitAttr::get(parameter.getContext()));
    if (rule.step <= step)
      parameter.setFrozen(rule.freezes);
    if (rule.step == 1)
      parameter.setStartsFrozen(rule.freezes);
  }
  return isUsed ? success() : emitError(nowhere) << "the pattern '" << rule.pattern << "' matches no parameter";
}

struct FreezePass : impl::FreezeBase<FreezePass> {
  using Base::Base;

  LogicalResult applyAll() {
    SmallVector<FreezeRule> schedule;
    for (const std::string &text : rules) {
      llvm::Expected<FreezeRule> rule = FreezeRule::parse(text);
      if (!rule)
        return emitError(UnknownLoc::get(&getContext()), llvm::toString(rule.takeError()));
      schedule.push_back(*rule);
    }
    llvm::stable_sort(schedule, [](const FreezeRule &a, const FreezeRule &b) { return a.step < b.step; });
    return success(
        llvm::all_of(schedule, [&](const FreezeRule &rule) { return succeeded(apply(rule, getOperation(), step)); }));
  }

  void runOnOperation() override {
    if (failed(applyAll()))
      signalPassFailure();
  }
};

} // namespace

llvm::Expected<FreezeRule> FreezeRule::parse(StringRef text) {
  const auto [kind, rest] = text.split(':');
  const auto [pattern, step] = rest.rsplit('@');
  FreezeRule rule{kind == "freeze", pattern.str()};
  if (kind != "freeze" && kind != "unfreeze")
    return llvm::createStringError("the rule '" + text + "' must start with 'freeze:' or 'unfreeze:'");
  if (rest.contains('@') && (step.getAsInteger(10, rule.step) || rule.step < 1))
    return llvm::createStringError("in '" + rest + "', the step after '@' must be a whole number from 1");
  return rule;
}

} // namespace fsdpc
