// Decides where and in which phase each op of a `RuleGraph` runs.

#include "passes/Builders.h"
#include "passes/analysis/Aliases.h"
#include "passes/analysis/Calls.h"
#include "passes/kernels/Elementwise.h"
#include "passes/shard/rules/RuleGraph.h"

using namespace mlir;

namespace fsdpc::rules {
namespace {

SmallVector<int64_t> shapeOf(Value tensor) { return compute::typeOf(tensor).getShape(); }
int64_t storedElements(Value tensor) { return compute::typeOf(getStorage(tensor)).getNumElements(); }

bool hasDenseResult(compute::CallOp call) {
  return call.getNumResults() == 1 && compute::typeOf(call.getResult(0)).isRowMajor() &&
         storedElements(call.getResult(0)) > 0;
}

bool isPointwise(compute::CallOp call) {
  return hasDenseResult(call) && !call.getInputs().empty() &&
         (call->hasAttr(compute::kPointwiseAttribute) || isElementwise(call) ||
          compute::hasProperty(call, compute::Pointwise));
}

/// The sorted dimensions of a sum or an extreme that partial results can stand for.
std::optional<SmallVector<int64_t>> findReducedDims(compute::CallOp call) {
  const auto listed = dyn_cast_if_present<ArrayAttr>(argumentOf(call, 1));
  if (!llvm::is_contained({compute::Kind::Sum, compute::Kind::Amax, compute::Kind::Amin}, compute::kindOf(call)) ||
      !listed || call.getInputs().size() != 1 || !hasDenseResult(call) ||
      isa<ComplexType>(dtypeOf(call.getInputs()[0])) ||
      (compute::kindOf(call) == compute::Kind::Amin && !isa<FloatType>(dtypeOf(call.getResult(0)))))
    return std::nullopt;
  // An empty list stands for all dimensions.
  const size_t rank = shapeOf(call.getInputs()[0]).size();
  SmallVector<int64_t> dims;
  for (const size_t dim : llvm::seq(rank))
    if (listed.empty() || llvm::any_of(listed, [&](Attribute each) { return dimOf(each, rank) == dim; }))
      dims.push_back(static_cast<int64_t>(dim));
  return dims;
}

bool reducesBlocks(compute::CallOp call, const Domain &domain) {
  const SmallVector<int64_t> shape = shapeOf(call.getInputs()[0]);
  const SmallVector<int64_t> dims = findReducedDims(call).value_or(SmallVector<int64_t>());
  return domain.blockElements > 1 && llvm::product_of(shape) == domain.elements && !dims.empty() &&
         dims.front() == std::ssize(shape) - std::ssize(dims) &&
         llvm::product_of(ArrayRef(shape).take_back(dims.size())) == domain.blockElements;
}

class Placer {
public:
  Placer(RuleGraph &graph, const Layout &layout, SymbolTable &symbols, ArrayAttr names)
      : graph(graph), layout(layout), symbols(symbols), isAlone(layout.getMesh().getRanks() == 1),
        builder(names.getContext()) {
    for (auto [number, name] : llvm::enumerate(names.getAsRange<FlatSymbolRefAttr>())) {
      auto member = members.emplace_back(symbols.lookup<fsdp::ParameterOp>(name.getAttr()));
      domains.push_back({number, member.getType().getNumElements(), layout.blockElementsOf(member)});
      maxSmallElements = std::max(maxSmallElements, Layout::maxReplicatedElements(member));
    }
  }

  void run() {
    for (size_t kept = SIZE_MAX; kept != onOwner.size();) {
      kept = onOwner.size();
      placeAll();
      keepOnOwner();
    }
    for (auto call : llvm::to_vector(graph.body().getOps<compute::CallOp>()))
      if (const Placement own = graph.placements.at(call);
          own.site == Site::Part && findReducedDims(call) && !reducesBlocks(call, own.domain))
        completeReduction(call);
    for (Operation *op : llvm::map_to_vector(graph.body(), [](Operation &each) { return &each; }))
      if (isa<compute::CallOp, fsdp::SetOp>(op) && !isPartial(op))
        for (OpOperand &operand : op->getOpOperands())
          convert(operand);
    assignPhases();
    assignPhases();
  }

private:
  static bool isPartial(Operation *op) {
    auto call = dyn_cast_if_present<compute::CallOp>(op);
    return call && call.getCallee() == kReducePart;
  }

  bool isSmall(Value tensor) const { return storedElements(tensor) <= maxSmallElements; }

  /// Where a consumer finds the tensor. A reduction's partial results have become whole by then.
  Placement sourceOf(Value tensor) const {
    const Placement own = graph.placementOf(tensor);
    auto call = getStorage(tensor).getDefiningOp<compute::CallOp>();
    return own.site == Site::Part && call && findReducedDims(call) && !reducesBlocks(call, own.domain) ? Placement()
                                                                                                       : own;
  }

  Placement placeStored(const fsdp::Place &place, int64_t elements) {
    if (isAlone || elements == 0)
      return {};
    const auto name = fsdp::StateOp::symbolFor(FlatSymbolRefAttr::get(members[place.member]), place.key);
    const Layout::Share share = place.slot == fsdp::Slot::State
                                    ? layout.shareOf(symbols.lookup<fsdp::StateOp>(name), members[place.member])
                                    : Layout::Share::Elements;
    if (share == Layout::Share::Whole)
      return {};
    return {Site::Part, share == Layout::Share::Even ? Domain{std::nullopt, elements} : domains[place.member]};
  }

  /// Whether each rank has those of the operand's elements that its part of the result needs.
  bool fits(Value operand, ArrayRef<int64_t> shape, const Domain &domain) const {
    const Placement source = sourceOf(operand);
    const Access access = accessOf(operand, shape, domain.blockElements);
    return source.site == Site::Part && source.domain == domain &&
           (access == Access::Same || (access == Access::PerBlock && llvm::product_of(shape) == domain.elements));
  }

  std::optional<Domain> findDomain(compute::CallOp call, bool readsOwner) const {
    if (findReducedDims(call)) {
      const Value input = call.getInputs()[0];
      const Domain domain = sourceOf(input).domain;
      return fits(input, shapeOf(input), domain) ? std::optional(domain) : std::nullopt;
    }
    if (!isPointwise(call))
      return std::nullopt;
    const SmallVector<int64_t> shape = shapeOf(call.getResult(0));
    SmallVector<Domain> candidates;
    for (const Value input : call.getInputs())
      if (fits(input, shape, sourceOf(input).domain))
        candidates.push_back(sourceOf(input).domain);
    if (!readsOwner && !isSmall(call.getResult(0)))
      llvm::copy_if(domains, std::back_inserter(candidates),
                    [&](const Domain &each) { return each.elements == llvm::product_of(shape); });
    for (const Domain &domain : candidates)
      if (llvm::all_of(call.getInputs(), [&](Value input) {
            return sourceOf(input).site != Site::Part || fits(input, shape, domain) || isSmall(input);
          }))
        return domain;
    return std::nullopt;
  }

  Placement placeCall(compute::CallOp call) const {
    if (isAlone)
      return {};
    if (onOwner.contains(call))
      return {Site::Owner};
    const bool readsOwner =
        llvm::any_of(call.getInputs(), [&](Value input) { return sourceOf(input).site == Site::Owner; });
    if (const std::optional<Domain> domain = findDomain(call, readsOwner))
      return {Site::Part, *domain};
    const bool isLight = isPointwise(call) || findReducedDims(call);
    const auto isAtHand = [&](Value input) {
      return sourceOf(input).site == Site::Everywhere || (isLight && !readsOwner && isSmall(input));
    };
    const bool isCheap = llvm::all_of(call.getInputs(), isAtHand) &&
                         llvm::all_of(call.getResults(), [&](Value result) { return isSmall(result); });
    return {isCheap ? Site::Everywhere : Site::Owner};
  }

  void placeAll() {
    for (Operation &op : graph.body()) {
      if (auto get = dyn_cast<fsdp::GetOp>(op))
        graph.placements[get] = placeStored(get.getPlace(), storedElements(get));
      else if (auto set = dyn_cast<fsdp::SetOp>(op))
        graph.placements[set] = graph.placementOf(graph.oldValueOf(set));
      else if (auto call = dyn_cast<compute::CallOp>(op))
        graph.placements[call] = placeCall(call);
    }
  }

  /// What lies between two calls of the owner stays there, so that one gather and one scatter are enough.
  void keepOnOwner() {
    const auto calls = llvm::to_vector(graph.body().getOps<compute::CallOp>());
    const auto isOwners = [&](Operation *op) { return graph.placements.lookup(op).site == Site::Owner; };
    DenseSet<Operation *> after;
    for (auto call : calls)
      if (isOwners(call) || llvm::any_of(call.getInputs(), [&](Value input) {
            return after.contains(getStorage(input).getDefiningOp());
          }))
        after.insert(call);
    DenseSet<Operation *> before;
    for (auto call : llvm::reverse(calls)) {
      if (!isOwners(call) && !before.contains(call))
        continue;
      for (const Value input : call.getInputs())
        before.insert(getStorage(input).getDefiningOp());
      if (after.contains(call))
        onOwner.insert(call);
    }
  }

  Value placed(compute::CallOp call, Placement placement) {
    graph.placements[call] = placement;
    return call.getResult(0);
  }

  /// Builds the partial results of a reduction, and the tensor of `type` that every rank has after their all-reduce.
  Value reduceParts(Value input, ArrayRef<int64_t> dims, bool isSum, compute::TensorType type, Placement placement) {
    const Location loc = input.getLoc();
    const Type f64 = builder.getF64Type();
    const Value partial =
        placed(createCall(builder, loc, kReducePart,
                          {input, builder.getI64IntegerAttr(0), builder.getI64ArrayAttr(shapeOf(input)),
                           builder.getI64ArrayAttr(dims), builder.getStringAttr(isSum ? "sum" : "amax")},
                          compute::TensorType::get(f64, {type.getNumElements()})),
               placement);
    return placed(createCast(builder, loc, createView(builder, partial, type.withElementType(f64)), type), {});
  }

  void completeReduction(compute::CallOp call) {
    builder.setInsertionPoint(call);
    const Placement placement = graph.placements.at(call);
    const auto negateForMinimum = [&](Value tensor, Placement where) {
      const Type type = compute::typeOf(tensor).asRowMajor();
      return compute::kindOf(call) == compute::Kind::Amin
                 ? placed(compute::CallOp::create(builder, call.getLoc(), "aten.neg", tensor, type), where)
                 : tensor;
    };
    const Value whole = reduceParts(
        negateForMinimum(call.getInputs()[0], placement), findReducedDims(call).value_or(SmallVector<int64_t>()),
        compute::kindOf(call) == compute::Kind::Sum, compute::typeOf(call.getResult(0)), placement);
    call.getResult(0).replaceAllUsesWith(negateForMinimum(whole, {}));
    graph.placements.erase(call);
    call.erase();
  }

  void convert(OpOperand &operand) {
    Operation *user = operand.getOwner();
    const Placement target = graph.placements.at(user);
    const Placement source = graph.placementOf(operand.get());
    const Value storage = getStorage(operand.get());
    auto call = dyn_cast<compute::CallOp>(user);
    if (target.site == Site::Owner || source.site == Site::Everywhere || isPartial(storage.getDefiningOp()))
      return;
    const bool isPointwisePart = call && target.site == Site::Part && !findReducedDims(call);
    const SmallVector<int64_t> shape = shapeOf(isPointwisePart ? call.getResult(0) : operand.get());
    if (source.site == Site::Part && (target.site == Site::Everywhere || !fits(operand.get(), shape, target.domain))) {
      Value &whole = replicated[storage];
      builder.setInsertionPointAfterValue(storage);
      if (!whole)
        whole = reduceParts(storage, {}, /*isSum=*/true, compute::typeOf(storage), source);
      rebase(operand, storage, whole);
    } else if (source.site == Site::Owner && target.site == Site::Part && !isSmall(storage) &&
               accessOf(operand.get(), shape, 1) != Access::Same) {
      // A scatter cuts a tensor in the order of its storage.
      builder.setInsertionPoint(user);
      operand.set(placed(compute::CallOp::create(builder, user->getLoc(), "aten.clone",
                                                 createBroadcast(builder, operand.get(), shape),
                                                 compute::TensorType::get(dtypeOf(operand.get()), shape)),
                         source));
    }
  }

  /// The first run finds the owner's phase, and the second moves all its calls there.
  void assignPhases() {
    const int ownerPhase = graph.ownerPhase.value_or(0);
    for (Operation &op : graph.body()) {
      if (!isa<compute::CallOp, fsdp::SetOp>(op))
        continue;
      Placement &own = graph.placements[&op];
      own.phase = own.site == Site::Owner ? ownerPhase : 0;
      for (const Value operand : op.getOperands()) {
        const Placement source = graph.placementOf(operand);
        own.phase =
            std::max(own.phase, source.phase + (source.site != own.site && source.site != Site::Everywhere ? 1 : 0));
      }
      if (own.site == Site::Owner)
        graph.ownerPhase = std::max(graph.ownerPhase.value_or(0), own.phase);
      graph.lastPhase = std::max(graph.lastPhase, own.phase);
    }
    // Parts are computed again from the old state in each phase, so nothing is written before the last. Within a phase
    // they come after what runs everywhere, so that is written later still.
    for (auto set : graph.body().getOps<fsdp::SetOp>())
      graph.placements[set].phase = graph.lastPhase + (graph.placements[set].site == Site::Part || isAlone ? 0 : 1);
  }

  RuleGraph &graph;
  const Layout &layout;
  SymbolTable &symbols;
  bool isAlone;
  OpBuilder builder;
  SmallVector<fsdp::ParameterOp> members;
  /// By member.
  SmallVector<Domain> domains;
  int64_t maxSmallElements = 0;
  DenseSet<Operation *> onOwner;
  /// The copies that every rank has of small split tensors.
  DenseMap<Value, Value> replicated;
};

} // namespace

void RuleGraph::place(const Layout &layout, SymbolTable &symbols, ArrayAttr members) {
  Placer(*this, layout, symbols, members).run();
  for (const auto &[op, placement] : placements)
    lastPhase = std::max(lastPhase, placement.phase);
}

} // namespace fsdpc::rules
