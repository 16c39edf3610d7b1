#include "passes/partition/Regions.h"

#include "passes/analysis/Aliases.h"
#include "passes/analysis/Calls.h"

#include <deque>

using namespace mlir;

namespace fsdpc::partition {
namespace {

/// A projection may yield gate and up, or queries, keys and values, side by side.
constexpr int64_t kMaxSections = 3;
/// A coarser cut keeps rows aligned and messages few, which is worth this much imbalance.
constexpr double kFreeImbalance = 1.03;

/// The cuts of so many columns, from the best.
SmallVector<Cut> listCuts(int64_t columns, int64_t ranks) {
  SmallVector<std::tuple<bool, double, int64_t, int64_t>> ranked;
  for (int64_t sections = 1; sections <= kMaxSections; ++sections) {
    for (int64_t extent = ranks; extent * sections <= columns; ++extent) {
      if (columns % (extent * sections) != 0 || (extent > ranks && extent % ranks == 0))
        continue;
      const double imbalance = static_cast<double>(llvm::alignTo(extent, ranks)) / static_cast<double>(extent);
      ranked.emplace_back(extent != ranks, std::max(imbalance, kFreeImbalance), sections, extent);
    }
  }
  llvm::sort(ranked);
  return llvm::map_to_vector(ranked, [&](const auto &each) {
    return Cut{std::get<3>(each), columns / std::get<2>(each) / std::get<3>(each)};
  });
}

class RegionGrower {
public:
  RegionGrower(const FunctionLoops &loops, const Tokens &tokens, const Choices &taken, const compute::Bounds &bounds,
               Operation *backward)
      : loops(loops), tokens(tokens), taken(taken), bounds(bounds), backward(backward) {}

  /// The result is empty if the split does not close.
  Choices grow(compute::CallOp seed, const Choice &choice) {
    if (!add(seed, choice))
      return Choices();
    for (; !pending.empty(); pending.pop_front()) {
      const Value base = pending.front();
      // The ranks can each take their part of what the caller passes.
      if (auto call = base.getDefiningOp<compute::CallOp>();
          call && !meet(call, call.getInputs().size() + cast<OpResult>(base).getResultNumber(), base))
        return Choices();
      for (OpOperand *use : getConsumers(base)) {
        auto call = dyn_cast<compute::CallOp>(use->getOwner());
        if (call ? !isUnread(call, use->getOperandNumber()) && !meet(call, use->getOperandNumber(), use->get())
                 : !isa<fsdp::OutputOp>(use->getOwner()))
          return Choices();
      }
    }
    return std::move(region);
  }

private:
  bool meet(compute::CallOp call, size_t port, Value tensor) {
    const auto known = cuts.find(Strided(tensor).base);
    if (known == cuts.end() || taken.contains(call) || !loops.routingOf(call).empty())
      return false;
    for (const Loop &loop : loops.of(call)) {
      const std::optional<Cut> cut = loop.findCut(port, tensor, known->second, bounds);
      if (!cut)
        continue;
      if (const auto earlier = region.find(call); earlier != region.end())
        return earlier->second.loop.name == loop.name && earlier->second.cut == *cut;
      // Any other sum in forward is a norm of the residual stream, or the like.
      const bool isForward = backward == nullptr || call->isBeforeInBlock(backward);
      return (!isForward || !loop.sums() || isa<compute::MatmulOp>(*call)) && add(call, {loop, *cut});
    }
    return false;
  }

  bool add(compute::CallOp call, const Choice &choice) {
    region[call] = choice;
    for (auto [port, tensor] : llvm::zip_equal(choice.loop.ports, tensorsAtPorts(call))) {
      const Strided seen(tensor);
      if (port.role != Port::Role::Along || seen.strides[port.dim] == 0 || !tokens.areIn(tensor) ||
          !tokens.isLearned(seen.base))
        continue;
      const std::optional<Cut> cut = findStorageCut(seen, port.split(choice.cut), bounds);
      if (!cut)
        return false;
      const auto [known, isNew] = cuts.try_emplace(seen.base, *cut);
      if (isNew)
        pending.push_back(seen.base);
      else if (known->second != *cut)
        return false;
    }
    return true;
  }

  const FunctionLoops &loops;
  const Tokens &tokens;
  const Choices &taken;
  const compute::Bounds &bounds;
  Operation *backward;
  Choices region;
  DenseMap<Value, Cut> cuts;
  std::deque<Value> pending;
};

} // namespace

Choices findRegions(fsdp::FuncOp function, const FunctionLoops &loops, const Tokens &tokens,
                    const compute::Bounds &bounds, int64_t ranks) {
  const auto markers = function.getOps<fsdp::BackwardOp>();
  Operation *backward = markers.empty() ? nullptr : *markers.begin();
  Choices regions;
  for (auto matmul : function.getOps<compute::MatmulOp>()) {
    const Loop *columns = loops.find(matmul, kColumns);
    if (backward != nullptr && backward->isBeforeInBlock(matmul))
      break;
    if (columns == nullptr || regions.contains(matmul) || !tokens.areIn(matmul.getResult(0)) ||
        tokens.areIn(matmul.getRhs()) || !tokens.isLearned(matmul.getRhs()))
      continue;
    for (const Cut &cut : listCuts(columns->size.asConstant().value_or(0), ranks)) {
      const Choices region = RegionGrower(loops, tokens, regions, bounds, backward).grow(matmul, {*columns, cut});
      regions.insert(region.begin(), region.end());
      if (!region.empty())
        break;
    }
  }
  return regions;
}

} // namespace fsdpc::partition
