#include "passes/Builders.h"
#include "passes/Passes.h"
#include "passes/analysis/Aliases.h"
#include "passes/analysis/Calls.h"
#include "passes/analysis/Rules.h"
#include "passes/shard/rules/Waves.h"

#include <list>

using namespace mlir;

namespace fsdpc {

#define GEN_PASS_DEF_SHARDRULES
#include "passes/Passes.h.inc"

namespace {

/// Replaces a rule's work on tensors by the op that lists what that work needs.
void delegate(fsdp::RuleOp rule) {
  auto builder = OpBuilder::atBlockEnd(rule.getBody());
  const size_t members = cast<ArrayAttr>(rule.getApplications()[0]).size();
  SmallVector<Value> numbers;
  SmallVector<llvm::SetVector<Attribute>, 0> reads(members);
  SmallVector<llvm::SetVector<Attribute>, 0> writes(members);
  SmallVector<Operation *> moved;
  for (Operation &op : *rule.getBody()) {
    if (!isOnTensors(&op))
      continue;
    moved.push_back(&op);
    if (auto upload = dyn_cast<fsdp::UploadOp>(op))
      numbers.push_back(upload.getNumber());
    else if (auto get = dyn_cast<fsdp::GetOp>(op))
      reads[get.getMember()].insert(builder.getStringAttr(get.getPlace().name()));
    else if (auto set = dyn_cast<fsdp::SetOp>(op))
      writes[set.getMember()].insert(builder.getStringAttr(set.getPlace().name()));
  }
  const auto byMember = [&](ArrayRef<llvm::SetVector<Attribute>> lists) {
    return builder.getArrayAttr(llvm::map_to_vector(
        lists, [&](const auto &names) -> Attribute { return builder.getArrayAttr(names.getArrayRef()); }));
  };
  fsdp::DelegateOp::create(builder, rule.getLoc(), numbers, byMember(reads), byMember(writes));
  for (Operation *op : llvm::reverse(moved))
    op->erase();
}

class RuleSharder {
public:
  RuleSharder(const Layout &layout, fsdp::FuncOp firstUpdate)
      : layout(layout), symbols(firstUpdate->getParentOp()), builder(firstUpdate.getLoc(), firstUpdate),
        function(fsdp::FuncOp::create(builder, "apply_rules", firstUpdate.getPrecision(), false, nullptr)) {}

  /// `firstNumber` is that of the rule's first application.
  void add(fsdp::RuleOp rule, int64_t firstNumber) {
    std::map<SmallVector<int64_t>, std::vector<rules::Application>> alike;
    for (auto [index, members] : llvm::enumerate(rule.getApplications().getAsRange<ArrayAttr>())) {
      const auto blocks = llvm::map_to_vector(members.getAsRange<FlatSymbolRefAttr>(), [&](FlatSymbolRefAttr name) {
        return layout.blockElementsOf(symbols.lookup<fsdp::ParameterOp>(name.getAttr()));
      });
      alike[blocks].push_back({nullptr, firstNumber + static_cast<int64_t>(index), members});
    }
    for (auto &[blocks, group] : alike)
      stage(rule, group);
    delegate(rule);
  }

  void finish(int64_t scratchBytes) {
    const Type number = compute::getNumberType(builder.getContext());
    Block *body =
        builder.createBlock(&function.getRegion(), {}, {number, number}, {builder.getLoc(), builder.getLoc()});
    const auto as = [&](Type dtype, Value value) {
      return createCast(builder, builder.getLoc(), value, compute::TensorType::get(dtype, {})).getResult(0);
    };
    const SmallVector<Value> arguments = {as(builder.getF32Type(), body->getArgument(0)), body->getArgument(0),
                                          as(builder.getI1Type(), body->getArgument(1))};
    for (const auto &wave : rules::formWaves(applications, layout.getMesh().getRanks(), scratchBytes))
      rules::writeWave(builder, layout, wave, arguments);
    eraseDeadOps(function);
  }

  void invokeAfter(fsdp::OptimizerStepOp step) {
    builder.setInsertionPointAfter(step);
    const Value scale = step.getScale();
    const Value skip = step.getSkip()
                           ? Value(step.getSkip())
                           : compute::CallOp::create(builder, "aten.zeros_like", scale, scale.getType()).getResult(0);
    fsdp::InvokeOp::create(builder, function.getNameAttr(), ValueRange{scale, skip}, nullptr, nullptr, nullptr,
                           nullptr);
  }

private:
  void stage(fsdp::RuleOp rule, std::vector<rules::Application> &group) {
    rules::StagedRule &own = staged.emplace_back(rules::StagedRule{rules::RuleGraph(rule), {}});
    own.graph.place(layout, symbols, group.front().members);
    const auto maxBlocks = [&](const rules::Domain &domain) {
      int64_t blocks = 1;
      for (const rules::Application &application : group)
        blocks = std::max(blocks, rules::splitOf(layout, domain, application.members).maxPart());
      return blocks;
    };
    own.stages = rules::writeStages(own.graph, "rule" + std::to_string(staged.size() - 1), function, maxBlocks);
    for (rules::Stage &stage : own.stages)
      if (llvm::any_of(group, [&](const rules::Application &each) { return isUnaligned(stage, each); }))
        stage.function->setDiscardableAttr(kUnalignedAttribute, builder.getUnitAttr());
    for (rules::Application &application : group) {
      application.rule = &own;
      applications.push_back(application);
    }
  }

  /// A shard of resident weights starts in the middle of them, and one that is split by rows may start anywhere.
  bool isUnaligned(const rules::Stage &stage, const rules::Application &application) const {
    constexpr int64_t kAlignedElements = 8;
    const rules::Domain &domain = stage.placement.domain;
    return domain.member && layout.getMesh().needsRefresh() &&
           (rules::splitOf(layout, domain, application.members).size * domain.blockElements) % kAlignedElements != 0;
  }

  const Layout &layout;
  SymbolTable symbols;
  ImplicitLocOpBuilder builder;
  fsdp::FuncOp function;
  std::list<rules::StagedRule> staged;
  std::vector<rules::Application> applications;
};

struct ShardRulesPass : impl::ShardRulesBase<ShardRulesPass> {
  using Base::Base;

  LogicalResult shard() {
    ModuleOp module = getOperation();
    const Layout layout(module);
    if (failed(layout.verifyComplete()) || failed(verifyRulesComplete(module, layout)))
      return failure();
    SmallVector<fsdp::OptimizerStepOp> steps;
    module.walk([&](fsdp::OptimizerStepOp step) { steps.push_back(step); });
    if (steps.empty() || llvm::none_of(module.getOps<fsdp::RuleOp>(), hasWorkOnTensors))
      return success();
    for (auto step : steps)
      if (!step.getScale())
        return step.emitOpError("has no scale; run --fsdp-insert-guarded-update first");

    RuleSharder sharder(layout, steps.front()->getParentOfType<fsdp::FuncOp>());
    int64_t number = 0;
    for (auto rule : module.getOps<fsdp::RuleOp>()) {
      if (hasWorkOnTensors(rule))
        sharder.add(rule, number);
      number += std::ssize(rule.getApplications());
    }
    sharder.finish(scratchBytes);
    for (auto step : steps)
      sharder.invokeAfter(step);
    return success();
  }

  void runOnOperation() override {
    if (failed(shard()))
      signalPassFailure();
  }
};

} // namespace
} // namespace fsdpc
