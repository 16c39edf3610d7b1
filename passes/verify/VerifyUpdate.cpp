#include "passes/Passes.h"
#include "passes/analysis/Aliases.h"
#include "passes/analysis/Rules.h"
#include "passes/verify/Checks.h"

#include <map>

using namespace mlir;

namespace fsdpc {
namespace {

/// The ops whose results `value` is computed from, its own included. It does not look beyond those for which
/// `isEnd` holds.
SetVector<Operation *> findSources(Value value, function_ref<bool(Operation *)> isEnd) {
  SetVector<Operation *> sources;
  if (Operation *op = value.getDefiningOp())
    sources.insert(op);
  for (size_t next = 0; next < sources.size(); ++next)
    for (const Value operand : isEnd(sources[next]) ? ValueRange() : ValueRange(sources[next]->getOperands()))
      if (Operation *op = operand.getDefiningOp())
        sources.insert(op);
  return sources;
}

/// A rank that decided from its own sums would take another step than the others.
LogicalResult verifyAlikeOnAllRanks(Operation *user, Value number, fsdp::MeshOp mesh) {
  // Totals differ between all ranks, and a gradient's squares only between shards.
  const auto isSum = [&](Operation *op) {
    auto reduce = dyn_cast<fsdp::AllReduceOp>(op);
    if (!reduce || reduce.getMaximum())
      return false;
    const fsdp::ProcessGroup group = *mesh.getGroup(reduce.getAxes());
    const bool isOfTotals = getStorage(reduce.getValue()).getDefiningOp<fsdp::TotalsOp>() != nullptr;
    return group.stride == 1 && group.size >= (isOfTotals ? mesh.getRanks() : mesh.getShards());
  };
  for (Operation *source : findSources(number, isSum)) {
    auto totals = dyn_cast<fsdp::TotalsOp>(source);
    if ((totals && totals.getLocal() && mesh.getRanks() > 1) ||
        (isa<fsdp::GradientSquaresOp>(source) && mesh.getShards() > 1)) {
      InFlightDiagnostic error = user->emitOpError("depends on a sum of this rank alone");
      error.attachNote(source->getLoc()) << "this is never summed over the ranks";
      return error;
    }
  }
  return success();
}

LogicalResult verifyScale(fsdp::OptimizerStepOp step, fsdp::MeshOp mesh) {
  if (!step.getScale())
    return step.emitOpError("has no scale; run --fsdp-insert-guarded-update first");
  const auto direct = findSources(step.getScale(), llvm::IsaPred<fsdp::GradientSquaresOp>);
  if (!direct.contains(step.getCount().getDefiningOp()))
    return step.emitOpError("has a scale that does not depend on its count");
  for (const Value number : {Value(step.getScale()), Value(step.getSkip())})
    if (number && failed(verifyAlikeOnAllRanks(step, number, mesh)))
      return failure();
  if (step->getParentOfType<fsdp::FuncOp>().getName() != "guarded_update")
    return success();
  const auto measured = llvm::find_if(direct, llvm::IsaPred<fsdp::GradientSquaresOp>);
  if (measured == direct.end() || !step.getSkip())
    return step.emitOpError("is guarded, so its scale must depend on the gradient's norm, and it must be able to skip");
  if (cast<fsdp::GradientSquaresOp>(*measured).getSegmentsAttr() != step.getSegmentsAttr())
    return (*measured)->emitOpError("must cover the segments of the step that it clips");
  return success();
}

/// The tensor of which `operand` is a copy by the time of `user`, or null.
Value findStagedFrom(Value operand, Operation *user) {
  for (Operation *other : operand.getUsers())
    if (auto copy = dyn_cast<fsdp::CopyOp>(other); copy && copy->isBeforeInBlock(user))
      for (auto [source, target] : llvm::zip_equal(copy.getSources(), copy.getTargets()))
        if (target == operand)
          return source;
  return nullptr;
}

bool isCopiedBack(Value operand, Value stored, Operation *user) {
  return llvm::any_of(operand.getUsers(), [&](Operation *other) {
    auto copy = dyn_cast<fsdp::CopyOp>(other);
    return copy && user->isBeforeInBlock(copy) &&
           llvm::is_contained(llvm::zip_equal(copy.getSources(), copy.getTargets()), std::tuple(operand, stored));
  });
}

/// Follows the invocations after an optimizer step, and counts what they write.
class WriteCounter {
public:
  explicit WriteCounter(ModuleOp module) {
    for (auto function : module.getOps<fsdp::FuncOp>())
      functions[function.getName()] = function;
  }

  /// By application, slot and tensor.
  using Key = std::tuple<int64_t, fsdp::Slot, StringRef>;
  std::map<Key, int64_t> counts;

  LogicalResult follow(fsdp::InvokeOp invoke) {
    fsdp::FuncOp callee = functions.lookup(invoke.getCallee());
    for (auto [number, tensor] : llvm::enumerate(invoke.getTensors())) {
      const Value staged = findStagedFrom(tensor, invoke);
      auto read = getStorage(staged ? staged : tensor).getDefiningOp<fsdp::ReadOp>();
      if (!read)
        continue;
      if (!invoke.getApplication())
        return invoke.emitOpError("passes ") << read.getTensorAttr() << " for no application of a rule";
      const Key key{*invoke.getApplication(), read.getSlot(), read.getTensor()};
      if (counts.contains(key))
        return invoke.emitOpError("uses ") << read.getTensorAttr() << " after its rule has written it";
      if (writesArgument(callee, number) && (!staged || isCopiedBack(tensor, staged, invoke)))
        ++counts[key];
    }
    return success(llvm::all_of(callee.getOps<fsdp::InvokeOp>(), [&](auto inner) { return succeeded(follow(inner)); }));
  }

private:
  llvm::StringMap<fsdp::FuncOp> functions;
};

bool sendsWeights(Operation *op) {
  auto transfer = dyn_cast<fsdp::Transfer>(op);
  return transfer && llvm::any_of(transfer.getSources(), [](Value source) {
           const std::optional<fsdp::Stored> stored = findStored(source);
           return stored && stored->isWeights();
         });
}

/// Checks that the functions after a step write what the delegated rules list, before resident weights are refreshed.
LogicalResult verifyDelegated(fsdp::OptimizerStepOp step, ModuleOp module) {
  WriteCounter counter(module);
  for (Operation *op = step; op != nullptr && !sendsWeights(op); op = op->getNextNode()) {
    auto invoke = dyn_cast<fsdp::InvokeOp>(op);
    if (!invoke)
      continue;
    if (!llvm::is_contained(invoke.getTensors(), step.getScale()) ||
        (step.getSkip() && !llvm::is_contained(invoke.getTensors(), step.getSkip())))
      return invoke.emitOpError("applies rules with another scale or skip than the optimizer step's");
    if (failed(counter.follow(invoke)))
      return failure();
  }
  int64_t application = 0;
  for (auto rule : module.getOps<fsdp::RuleOp>()) {
    for (const size_t index : llvm::seq(rule.getApplications().size())) {
      for (auto delegate : rule.getOps<fsdp::DelegateOp>()) {
        for (const std::optional<fsdp::Place> &listed : fsdp::getMovedPlaces(delegate, /*isWritten=*/true)) {
          const fsdp::Place place = listed.value_or(fsdp::Place());
          const FlatSymbolRefAttr member = rule.getMember(index, place.member);
          const StringRef tensor =
              place.slot == fsdp::Slot::State ? fsdp::StateOp::symbolFor(member, place.key) : member.getValue();
          if (counter.counts.erase({application, place.slot, tensor}) == 0)
            return step.emitOpError("is not followed by a write of \"") << place.name() << "\" of " << member;
        }
      }
      ++application;
    }
  }
  if (!counter.counts.empty())
    return step.emitOpError("is followed by a write of '")
           << std::get<StringRef>(counter.counts.begin()->first) << "', which its rule does not list";
  return success();
}

LogicalResult verifyRule(fsdp::RuleOp rule, const Layout &layout, const SymbolTable &symbols) {
  if (hasWorkOnTensors(rule))
    return rule.emitOpError("is not sharded; run --fsdp-shard-rules first");
  for (auto map : rule.getOps<fsdp::MapOp>()) {
    ModuleOp kernels = findKernels(rule->getParentOfType<ModuleOp>());
    if (!kernels || kernels.lookupSymbol(map.getKernel()) == nullptr)
      return map.emitOpError("names no kernel of the program");
    for (const StringRef name : map.getTensors()) {
      const fsdp::Place place = fsdp::Place::parse(name, 0).value_or(fsdp::Place());
      for (size_t index = 0; place.slot == fsdp::Slot::State && index < rule.getApplications().size(); ++index) {
        const FlatSymbolRefAttr member = rule.getMember(index, 0);
        auto state = symbols.lookup<fsdp::StateOp>(fsdp::StateOp::symbolFor(member, place.key));
        if (layout.shareOf(state, symbols.lookup<fsdp::ParameterOp>(member.getAttr())) != Layout::Share::Elements)
          return map.emitOpError("takes \"") << name << "\", which does not lie like the elements of " << member;
      }
    }
  }
  return success();
}

/// Whether two conditions exclude each other is the tracer's to know, but a rule without one excludes nothing.
LogicalResult verifyAppliedOnce(ModuleOp module) {
  DenseMap<Attribute, fsdp::RuleOp> rules;
  for (auto rule : module.getOps<fsdp::RuleOp>()) {
    for (const ArrayAttr members : rule.getApplications().getAsRange<ArrayAttr>()) {
      for (const Attribute member : members) {
        auto [earlier, isFirst] = rules.try_emplace(member, rule);
        if (!isFirst && (earlier->second == rule || rule.getOps<fsdp::OnlyIfOp>().empty() ||
                         earlier->second.getOps<fsdp::OnlyIfOp>().empty()))
          return rule.emitOpError("updates ") << member << " a second time in one step";
      }
    }
  }
  return success();
}

} // namespace

LogicalResult verifyUpdate(ModuleOp module, const Layout &layout) {
  const SymbolTable symbols(module);
  if (failed(verifyRulesComplete(module, layout)) || failed(verifyAppliedOnce(module)))
    return failure();
  for (auto rule : module.getOps<fsdp::RuleOp>())
    if (failed(verifyRule(rule, layout, symbols)))
      return failure();
  for (auto function : module.getOps<fsdp::FuncOp>())
    for (auto step : function.getOps<fsdp::OptimizerStepOp>())
      if (failed(verifyScale(step, layout.getMesh())) || failed(verifyDelegated(step, module)))
        return failure();
  return success();
}

} // namespace fsdpc
