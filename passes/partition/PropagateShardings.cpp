#include "passes/Passes.h"
#include "passes/analysis/Aliases.h"
#include "passes/partition/Emitter.h"
#include "passes/partition/Regions.h"
#include "planner/Costs.h"

using namespace mlir;

namespace fsdpc {

#define GEN_PASS_DEF_PROPAGATESHARDINGS
#include "passes/Passes.h.inc"

namespace partition {
namespace {

/// A label is compared with the classes' numbers in f32.
constexpr int64_t kMaxClasses = 1 << 24;

/// Chooses for each call in turn, knowing the shardings of its inputs.
class Propagation {
public:
  Propagation(fsdp::FuncOp function, fsdp::MeshOp mesh, StringRef axis, StringRef attention,
              const planner::Machine &machine)
      : function(function), mesh(mesh), axis(axis), ranks(mesh.getSize(axis)), attentionMethod(attention),
        machine(machine), bounds(function.getBounds()), symbols(function->getParentOp()), loops(function, bounds),
        tokens(function, loops, bounds, ranks, axis == fsdp::kContextAxis) {
    if (axis == fsdp::kTensorAxis)
      choices = findRegions(function, loops, tokens, bounds, ranks);
  }

  void run() {
    for (auto read : function.getOps<fsdp::ReadParameterOp>()) {
      if (symbols.lookup<fsdp::ParameterOp>(read.getParameter()).getSlabAxis() != axis)
        continue;
      shardings[read] = Sharding::ofSlabs(sizesOf(read), ranks);
      hasSlabs = true;
    }
    for (Operation &op : *function.getBody()) {
      isForward &= !isa<fsdp::BackwardOp>(op);
      auto call = dyn_cast<compute::CallOp>(op);
      if (!call)
        continue;
      const std::optional<Choice> choice = choices.contains(call) ? choices.at(call) : choose(call);
      // As in the partitioned program, a sum that has been taken stays taken.
      for (auto [number, input] : llvm::enumerate(call.getInputs()))
        if (isPartial(input) && (!choice || choice->loop.ports[number].role < Port::Role::Summed))
          shardings.erase(Strided(input).base);
      if (!choice)
        continue;
      choices[call] = *choice;
      for (const OpResult result : call.getResults())
        shardings[result] = choice->shardingOf(call, result.getResultNumber());
      annotate(call, *choice);
    }
  }

private:
  Sharding shardingOf(Value tensor) const { return shardings.lookup(Strided(tensor).base); }
  bool isPartial(Value tensor) const { return shardingOf(tensor).kind == Sharding::Kind::Partial; }
  double largest(const Polynomial &size) const {
    return static_cast<double>(
        bounds.getInterval(size.toExpr(mesh->getContext())).value_or(compute::Bounds::Interval()).high);
  }

  std::optional<Choice> choose(compute::CallOp call) const {
    const Choice *overTokens = tokens.findChoice(call);
    if (!loops.routingOf(call).empty())
      return overTokens != nullptr ? std::optional(*overTokens) : std::nullopt;
    if (auto attention = dyn_cast<compute::AnyAttentionOp>(*call))
      return chooseForAttention(attention, overTokens);
    if (std::optional<Choice> choice = chooseVocabulary(call))
      return choice;
    if (std::optional<Loop> terms = findTerms(call, [&](Value input) { return isPartial(input); });
        terms && defersSum(call))
      return Choice{*terms, {}};
    if (overTokens != nullptr && llvm::any_of(call.getInputs(), [&](Value input) { return tokens.isLearned(input); }))
      return *overTokens;
    for (auto [port, input] : llvm::enumerate(call.getInputs()))
      for (const Loop &loop : shardingOf(input).kind == Sharding::Kind::Split ? loops.of(call) : ArrayRef<Loop>())
        if (const auto cut = loop.findCut(port, input, shardingOf(input).cut, bounds); cut && loop.name != kVocabulary)
          return Choice{loop, *cut};
    return std::nullopt;
  }

  /// A parameter's gradient is summed later anyway. Terms of an activation are best added to each other first, and
  /// otherwise summed at once, which leaves each rank less work.
  bool defersSum(compute::CallOp call) const {
    // A term of 0 would turn an infinite result into NaN, and the rest of forward may make that finite again.
    if (llvm::is_contained({"mul", "div"}, baseNameOf(call)) && isForward)
      return false;
    if (!tokens.areIn(call.getResult(0)))
      return true;
    if (isa<compute::CastOp>(*call))
      return dtypeOf(call.getResult(0)).isF32() && findOnlyConsumer<compute::BinaryOp>(call.getResult(0)) &&
             baseNameOf(findOnlyConsumer<compute::BinaryOp>(call.getResult(0))) == "add";
    return baseNameOf(call) == "add" && llvm::all_of(call.getInputs(), [&](Value input) { return isPartial(input); });
  }

  /// A table whose slabs lie with the ranks stays there, unless it is small beside the tokens.
  std::optional<Choice> chooseVocabulary(compute::CallOp call) const {
    const Loop *loop = loops.find(call, kVocabulary);
    const int64_t size = loop != nullptr ? loop->size.asConstant().value_or(0) : 0;
    if (axis != fsdp::kTensorAxis || !hasSlabs || size > kMaxClasses ||
        size <= (ranks - 1) * llvm::divideCeilSigned(size, ranks))
      return std::nullopt;
    constexpr double kTokensPerRow = 4;
    const bool isLoss = isa<compute::LinearCrossEntropyOp>(*call);
    const Value table = call.getInputs()[isLoss ? 1 : 0];
    if ((!isa<compute::ScatterRowsOp>(*call) && shardingOf(table).kind != Sharding::Kind::Split) ||
        (!isLoss && kTokensPerRow * static_cast<double>(size) < largest(productOf(sizesOf(call.getInputs()[1])))))
      return std::nullopt;
    return Choice{*loop, Cut{size}.canonical(ranks)};
  }

  std::optional<Choice> chooseForAttention(compute::AnyAttentionOp attention, const Choice *overTokens) const {
    // Backward reads forward's random state, which is each rank's own.
    if (OpOperand *state = attention.findOperand("state")) {
      const auto forward = choices.find(state->get().getDefiningOp());
      const Loop *loop = forward != choices.end() ? loops.find(attention, forward->second.loop.name) : nullptr;
      return loop != nullptr ? std::optional(Choice{*loop, forward->second.cut}) : std::nullopt;
    }
    if (overTokens == nullptr)
      return std::nullopt;
    const Loop *heads = loops.find(attention, kHeads);
    const int64_t count = heads != nullptr ? heads->size.asConstant().value_or(0) : 0;
    // The axis `tensor` is still to come, and takes the outermost part of the heads.
    const int64_t later = axis == fsdp::kContextAxis ? mesh.getSize(fsdp::kTensorAxis) : 1;
    const bool canExchange = later > 1 ? count > 0 && count % (later * ranks) == 0 : count > 1;
    const bool canPassKeys = overTokens->loop.name != kQueries || overTokens->cut.period() == overTokens->loop.size;
    if (canExchange && overTokens->loop.name == kQueries &&
        (!canPassKeys || attentionMethod == "heads" ||
         (attentionMethod == "auto" && isExchangeFaster(attention, count / later))))
      return Choice{*heads, Cut{count / later}.canonical(ranks)};
    return canPassKeys ? std::optional(*overTokens) : std::nullopt;
  }

  /// Compares forward and backward together, for the heads of keys that this axis has to share.
  bool isExchangeFaster(compute::AnyAttentionOp attention, int64_t heads) const {
    const auto bytesOf = [&](Value tensor) {
      return largest(productOf(sizesOf(tensor))) * static_cast<double>(compute::typeOf(tensor).getElementBytes());
    };
    const auto count = static_cast<double>(ranks);
    const double queries = bytesOf(attention.getQuery());
    const double keys = bytesOf(attention.getKey()) + bytesOf(attention.getValue());
    const int64_t stride = mesh.getGroupAlong(axis).stride;
    const auto secondsOf = [&](int shuffles, double bytes, bool isAllToAll) {
      const planner::TransferCost cost = planner::costOfShuffle(machine, {bytes / shuffles, ranks, stride, isAllToAll});
      return shuffles * (cost.latencySeconds + cost.linkSeconds);
    };
    const planner::Flops &rates = machine.attention;
    const double flops = 14 * largest(productOf(sizesOf(attention.getQuery())) * sizesOf(attention.getKey())[2]) /
                         (attention.isCausal() ? 2 : 1) / count;
    const double compute =
        flops / (compute::typeOf(attention.getQuery()).getElementBytes() < 4 ? rates.narrow : rates.wide);
    // The rank with the most heads sets the pace.
    const double imbalance = static_cast<double>(llvm::alignTo(heads, ranks)) / static_cast<double>(heads);
    // Flash attention takes causality at an offset. With a window, a mask or documents beside that, a GPU works in
    // tiles.
    const compute::Visibility seen = attention.getVisibility();
    const bool isTiled = machine.isGpu && (seen.before || seen.after || seen.queryGroups || seen.mask);
    const double slowdown = isTiled ? 3 : 1 / (seen.isCausal ? machine.windowShare : 1);
    return (compute * imbalance) +
               secondsOf(8, imbalance * ((4 * queries) + (2 * keys)) / count, /*isAllToAll=*/true) <=
           (compute * slowdown) + secondsOf(6, 3 * keys, /*isAllToAll=*/false);
  }

  void annotate(compute::CallOp call, const Choice &choice) const {
    Emitter build(call.getLoc(), call.getContext());
    NamedAttrList fields;
    fields.set("over", build.getStringAttr(axis));
    fields.set("loop", build.getStringAttr(choice.loop.name));
    if (choice.loop.name != kTerms) {
      fields.set("extent", build.size(choice.cut.extent));
      fields.set("inner", build.size(choice.cut.inner));
    }
    if (choice.cut.isFolded)
      fields.set("folded", build.getUnitAttr());
    call->setDiscardableAttr(kSplitAttribute, fields.getDictionary(call.getContext()));
  }

  fsdp::FuncOp function;
  mutable fsdp::MeshOp mesh;
  StringRef axis;
  int64_t ranks;
  StringRef attentionMethod;
  const planner::Machine &machine;
  compute::Bounds bounds;
  SymbolTable symbols;
  FunctionLoops loops;
  Tokens tokens;
  bool hasSlabs = false;
  /// Whether the call at hand is in forward.
  bool isForward = true;
  Choices choices;
  DenseMap<Value, Sharding> shardings;
};

} // namespace
} // namespace partition

namespace {

struct PropagateShardingsPass : impl::PropagateShardingsBase<PropagateShardingsPass> {
  using Base::Base;

  llvm::Error propagate() {
    ModuleOp module = getOperation();
    auto mesh = fsdp::findDeclaration<fsdp::MeshOp>(module);
    if (!mesh || (axis != fsdp::kContextAxis && axis != fsdp::kTensorAxis))
      return llvm::createStringError(
          "shardings need a mesh, and the axis context or tensor; run --fsdp-declare-mesh first");
    if (!llvm::is_contained({"auto", "heads", "keys"}, StringRef(splitAttention)))
      return llvm::createStringError("attention is split by auto, heads or keys, not '" + splitAttention + "'");
    // All ranks must come to the same program, so no host's own measurements count unless they are asked for.
    const bool isGpu = targetsCuda(module);
    llvm::Expected<planner::Machine> described =
        planner::Machine::load(!machine.empty() ? StringRef(machine) : StringRef(isGpu ? "h100" : "cpu"), isGpu);
    if (!described)
      return described.takeError();
    for (auto function : module.getOps<fsdp::FuncOp>())
      if (function.getName() == "micro_batch" && mesh.getSize(axis) > 1)
        partition::Propagation(function, mesh, axis, splitAttention, *described).run();
    return llvm::Error::success();
  }

  void runOnOperation() override {
    if (failed(reportRefusal(getContext(), propagate())))
      signalPassFailure();
  }
};

} // namespace
} // namespace fsdpc
