#include "passes/Passes.h"
#include "passes/partition/Loops.h"
#include "passes/partition/Resharder.h"

using namespace mlir;

namespace fsdpc {

#define GEN_PASS_DEF_SPREADEXPERTS
#include "passes/Passes.h.inc"

namespace partition {
namespace {

/// Whether a tensor is the same on all ranks because it is a parameter, in whatever dtype.
bool isParameter(Value tensor) {
  const Value base = Strided(tensor).base;
  auto copy = base.getDefiningOp<compute::CopyOp>();
  return copy ? isParameter(copy.getInput()) : base.getDefiningOp<fsdp::ReadParameterOp>() != nullptr;
}

/// Whether a call has a size among its arguments, apart from one that is `excepted`. Each rank has its own sizes.
bool takesSizes(compute::CallOp call, std::optional<size_t> excepted = std::nullopt) {
  return llvm::any_of(llvm::enumerate(call.getArguments()), [&](const auto &each) {
    return each.index() != excepted &&
           Attribute(each.value()).walk([](compute::SizeAttr) { return WalkResult::interrupt(); }).wasInterrupted();
  });
}

/// Rewrites a function for a rank that has its own micro-batch, and some of the experts. To the resharder, a tensor
/// that is whole is then the rank's own.
class ExpertSpreader {
public:
  ExpertSpreader(fsdp::FuncOp function, Parts &parts, const SymbolTable &symbols)
      : parts(parts), resharder(function, parts, symbols), build(resharder.emitter()) {
    for (auto matmul : function.getOps<compute::GroupedMatmulOp>())
      if (matmul.getEnds() && !canSpread(matmul))
        staying.insert(Strided(matmul.getEnds()).base);
  }

  LogicalResult run() {
    return resharder.rewrite([&](Operation *op) -> LogicalResult {
      auto call = dyn_cast<compute::CallOp>(op);
      if (auto matmul = dyn_cast<compute::GroupedMatmulOp>(op);
          matmul && matmul.getEnds() && !staying.contains(Strided(matmul.getEnds()).base)) {
        spreadMatmul(matmul);
        return success();
      }
      if (call && (followRows(call) || followExperts(call)))
        return success();
      if (call && fillWithoutRows(call))
        return success();
      auto gradient = dyn_cast<fsdp::GradientOp>(op);
      const auto isOfAllRanks = [&](Value operand) { return ofAllRanks.contains(Strided(operand).base); };
      if (!gradient && llvm::any_of(op->getOperands(), isOfAllRanks))
        return emitError(op->getLoc(), "the gradient of stacked experts is changed here, which needs each rank's own; "
                                       "change it in the optimizer, or train without the axis expert");
      for (const Value operand : op->getOperands())
        bringBack(operand);
      if (gradient && (resharder.isInSlabs(gradient.getParameterAttr()) || isOfAllRanks(gradient.getValue()))) {
        regardAsTerm(gradient.getValue());
        resharder.copyGradient(gradient);
      } else {
        resharder.copy(op);
      }
      return success();
    });
  }

private:
  /// The rows that one tensor of ends groups.
  struct Route {
    /// [ranks, experts]: the ends of each rank.
    Value allEnds;
    /// The ends of this rank's experts, among the rows that it receives.
    Value ownEnds;
    int64_t dim = 0;
    Polynomial rows;
    Polynomial received;
  };
  /// Storage of the old function whose rows lie with their experts.
  struct Away {
    Value own;
    size_t route = 0;
  };

  bool canSpread(compute::GroupedMatmulOp matmul) const {
    return matmul.isOfRows() && !matmul.getConditionAttr() && parts.bounds().findComputedIn(matmul).empty() &&
           compute::typeOf(matmul.getEnds()).isStatic() && sizesOf(matmul.getEnds())[0] != 1 &&
           (matmul.sumsRows() || isParameter(matmul.getRhs()));
  }

  Cut cutOfExperts(const Polynomial &experts) const { return Cut{experts}.canonical(parts.ranks()); }

  size_t routeOf(Value ends, const Polynomial &rows) {
    const auto [known, isNew] = routeNumbers.try_emplace(ends, routes.size());
    if (!isNew)
      return known->second;
    const Polynomial experts = sizesOf(ends)[0];
    // The operand is a copy, since an idle rank overwrites it.
    const Value allEnds = resharder.stack(build.clone(resharder.whole(ends)), /*isOwnData=*/true);
    const Value starts =
        build.call("aten.constant_pad_nd", {build.sum(allEnds, 0), build.sizes({1, 0})}, dtypeOf(ends), {experts + 1});
    const auto [first, count] = parts.runsOf(Cut{experts}).front();
    const auto from = [&](const Polynomial &start, const Polynomial &size) {
      return build.map("aten.sub.Tensor", {build.narrow(starts, 0, start, size), build.narrow(starts, 0, first, 1)});
    };
    const int64_t maxRows = parts.maximumOf(rows);
    const int64_t dim = parts.declareComputed(maxRows * parts.ranks(), maxRows);
    const Value ownEnds = from(first + 1, count);
    createCall(build, build.getLoc(), "aten._local_scalar_dense", {from(first + count, 1)}, {}).setBinds(ArrayRef(dim));
    routes.push_back({allEnds, ownEnds, dim, rows, Polynomial(build.getAffineSymbolExpr(dim))});
    return routes.size() - 1;
  }

  Value dispatch(Value storage, const Polynomial &width, const Route &route, bool goesBack) {
    return build.call(compute::calleeFor(compute::Kind::Dispatch),
                      {build.reshape(storage, {goesBack ? route.received : route.rows, width}), route.allEnds,
                       build.size(route.dim), build.getBoolAttr(goesBack)},
                      dtypeOf(storage), {goesBack ? route.rows : route.received, width});
  }

  /// The cut of a tensor's storage into the rows, if they are outermost there and are this dimension.
  std::optional<Cut> findRows(Value tensor, size_t dim, const Route &route) const {
    const Strided seen(tensor);
    const auto cut =
        seen.sizes[dim] == route.rows ? findStorageCut(seen, {dim, {route.rows}}, parts.bounds()) : std::nullopt;
    return cut && cut->period() == productOf(sizesOf(seen.base)) && cut->inner.asConstant() ? cut : std::nullopt;
  }

  /// An old tensor, with the rows of this rank's experts in one dimension.
  Value withExperts(Value old, size_t dim, size_t number) {
    const Route &route = routes[number];
    const Strided seen(old);
    const std::optional<Cut> cut = findRows(old, dim, route);
    const auto known = away.find(seen.base);
    if (cut && known != away.end() && known->second.route == number)
      return build.view(known->second.own, shrinkView(seen, *cut, dim, route.received));
    bringBack(old);
    if (!cut) {
      const SmallVector<size_t> order = {dim, 1 - dim};
      const Value rows = build.clone(build.permute(resharder.whole(old), order));
      return build.permute(dispatch(rows, sizesOf(rows)[1], route, /*goesBack=*/false), order);
    }
    const Value own = dispatch(resharder.whole(seen.base), cut->inner, route, /*goesBack=*/false);
    away[seen.base] = {own, number};
    return build.view(own, shrinkView(seen, *cut, dim, route.received));
  }

  void bringBack(Value old) {
    if (resharder.holds(old))
      return;
    const Value base = Strided(old).base;
    const auto [own, number] = away.at(base);
    const Polynomial width = productOf(sizesOf(base)).dividedBy(routes[number].rows).value_or(0);
    resharder.hold(base, dispatch(own, width, routes[number], /*goesBack=*/true));
  }

  Type typeWithExperts(Value result, size_t dim, const Route &route) {
    const Strided seen(result);
    const Strided own = shrinkView(seen, Cut{route.rows, seen.strides[dim]}, dim, route.received);
    return build.tensorType(dtypeOf(result), own.sizes, own.strides);
  }

  void spreadMatmul(compute::GroupedMatmulOp matmul) {
    const size_t dim = matmul.sumsRows() ? 1 : 0;
    const size_t route = routeOf(matmul.getEnds(), sizesOf(matmul.getLhs())[dim]);
    const Value result = matmul.getResult(0);
    const DimCut experts{0, cutOfExperts(sizesOf(matmul.getEnds())[0])};
    const Value lhs = withExperts(matmul.getLhs(), dim, route);
    if (matmul.sumsRows()) {
      const auto [type, sharding] = resharder.shrink(result, experts);
      const Value rhs = withExperts(matmul.getRhs(), 0, route);
      resharder.hold(result, resharder.copy(matmul, {lhs, rhs, routes[route].ownEnds}, type).getResult(0), sharding);
      ofAllRanks.insert(result);
      return;
    }
    const Value weights = resharder.split(matmul.getRhs(), experts);
    away[result] = {
        resharder.copy(matmul, {lhs, weights, routes[route].ownEnds}, typeWithExperts(result, 0, routes[route]))
            .getResult(0),
        route};
  }

  /// A call on rows that are away goes to them, if it treats them one by one and needs nothing else of their rank.
  bool followRows(compute::CallOp call) {
    const auto isAway = [&](Value input) { return away.contains(Strided(input).base) && !resharder.holds(input); };
    const auto absent = llvm::find_if(call.getInputs(), isAway);
    if (absent == call.getInputs().end() || call.getRandomKeyAttr())
      return false;
    const size_t number = away.at(Strided(*absent).base).route;
    const SmallVector<Value> tensors = tensorsAtPorts(call);
    // What has been at home all along would cost a collective.
    const auto isOverRows = [&](const Loop &loop) {
      return llvm::all_of(llvm::enumerate(loop.ports, tensors), [&](const auto &each) {
        const auto &[index, port, tensor] = each;
        return port.role == Port::Role::Along && findRows(tensor, port.dim, routes[number]) &&
               (index >= call.getInputs().size() || away.contains(Strided(tensor).base));
      });
    };
    const SmallVector<Loop, 4> loops = findLoops(call, parts.bounds());
    const auto *loop = llvm::find_if(loops, isOverRows);
    if (loop == loops.end() || takesSizes(call, loop->shapeArgument) || baseNameOf(call).ends_with("_like"))
      return false;
    SmallVector<Value> inputs;
    SmallVector<Type> types;
    for (auto [index, port, tensor] : llvm::enumerate(loop->ports, tensors)) {
      if (index < call.getInputs().size())
        inputs.push_back(withExperts(tensor, port.dim, number));
      else
        types.push_back(typeWithExperts(tensor, port.dim, routes[number]));
    }
    compute::CallOp own = resharder.copy(call, inputs, types);
    if (loop->shapeArgument)
      compute::setArgument(own, *loop->shapeArgument, build.sizes(sizesOf(own.getResult(0))));
    for (auto [before, after] : llvm::zip_equal(call.getResults(), own.getResults()))
      away[before] = {after, number};
    return true;
  }

  /// A call that takes only the dtype of rows that are away leaves them there.
  bool fillWithoutRows(compute::CallOp call) {
    if (!isUnread(call, 0) || resharder.holds(call.getInputs()[0]))
      return false;
    const Type dtype = dtypeOf(call.getInputs()[0]);
    const Value like = build.call("aten.scalar_tensor", {build.real(0), build.dtype(dtype)}, dtype, {});
    resharder.hold(call.getResult(0), resharder.copy(call, like, call.getResultTypes()).getResult(0));
    return true;
  }

  /// A rank's own gradient is a term of the sum over the ranks.
  void regardAsTerm(Value old) {
    if (const Value base = Strided(old).base; resharder.shardingOf(base).kind == Sharding::Kind::Whole) {
      // The reduction may overwrite its operand, and other calls still need the tensor as it is.
      const Value own = resharder.whole(base);
      resharder.hold(base, compute::CallOp::create(build, "aten.clone", own, own.getType()).getResult(0),
                     {Sharding::Kind::Partial});
    }
  }

  /// Copies of the experts' weights stay with their ranks, and so do copies and sums of their gradients.
  bool followExperts(compute::CallOp call) {
    const auto isSplit = [&](Value input) {
      return resharder.holds(input) && resharder.shardingOf(input).kind == Sharding::Kind::Split;
    };
    const auto split = llvm::find_if(call.getInputs(), isSplit);
    if (split == call.getInputs().end() || call.getNumResults() != 1)
      return false;
    const bool isGradient = ofAllRanks.contains(Strided(*split).base);
    const auto isConstant = [](Value input) {
      auto fill = input.getDefiningOp<compute::CallOp>();
      return fill && isPlain(fill) && fill.getNumOperands() == 0 && !takesSizes(fill);
    };
    auto sum = dyn_cast<compute::BinaryOp>(*call);
    const bool adds = isGradient && sum && sum.addsTensors() && sizesOf(sum.getLhs()) == sizesOf(sum.getRhs());
    const bool masks =
        isGradient && isa<compute::MaskedFillOp>(*call) && llvm::all_of(call.getInputs().drop_front(), isConstant);
    const auto dim = findDimCut(Strided(*split), resharder.shardingOf(*split).cut, parts.bounds());
    if ((!isa<compute::CopyOp>(*call) && !adds && !masks) || !dim || !findDenseOrder(Strided(call.getResult(0))))
      return false;
    SmallVector<Value> inputs;
    for (const Value input : call.getInputs()) {
      const bool isMask = masks && !inputs.empty();
      if (adds)
        regardAsTerm(input);
      inputs.push_back(isMask ? resharder.whole(input) : resharder.split(input, *dim));
    }
    const auto [type, sharding] = resharder.shrink(call.getResult(0), *dim);
    resharder.hold(call.getResult(0), resharder.copy(call, inputs, type).getResult(0), sharding);
    if (isGradient)
      ofAllRanks.insert(call.getResult(0));
    return true;
  }

  Parts &parts;
  Resharder resharder;
  Emitter &build;
  /// The ends whose matmuls each rank computes for itself, on gathered weights.
  DenseSet<Value> staying;
  std::vector<Route> routes;
  DenseMap<Value, size_t> routeNumbers;
  DenseMap<Value, Away> away;
  /// The gradients of this rank's experts, which hold the terms of all ranks.
  DenseSet<Value> ofAllRanks;
};

} // namespace
} // namespace partition

namespace {

struct SpreadExpertsPass : impl::SpreadExpertsBase<SpreadExpertsPass> {
  void runOnOperation() override {
    ModuleOp module = getOperation();
    if (auto mesh = fsdp::findDeclaration<fsdp::MeshOp>(module); !mesh || mesh.getSize(fsdp::kExpertAxis) == 1)
      return;
    partition::Parts parts(module, fsdp::kExpertAxis);
    const SymbolTable symbols(module);
    for (auto function : llvm::to_vector(module.getOps<fsdp::FuncOp>()))
      if (!function.getOps<fsdp::ReadParameterOp>().empty() &&
          failed(partition::ExpertSpreader(function, parts, symbols).run()))
        signalPassFailure();
  }
};

} // namespace
} // namespace fsdpc
