#include "passes/partition/FunctionLoops.h"

#include "passes/analysis/Calls.h"

#include "llvm/ADT/MapVector.h"

using namespace mlir;

namespace fsdpc::partition {
namespace {

/// Follows the results of a sort of the pairs of a token and an expert, and finds each call's loop over those.
class RoutingMatcher {
public:
  RoutingMatcher(compute::CallOp sort, const FunctionLoops &loops, const compute::Bounds &bounds)
      : sort(sort), loops(loops), bounds(bounds), pairs(sizesOf(sort.getInputs()[0])[0]) {}

  /// The result is empty unless the order has no other effect.
  llvm::MapVector<compute::CallOp, Loop> run() {
    found[sort] = {"", pairs, SmallVector<Port, 4>(1 + sort.getNumResults(), Port::along(0))};
    meanings[sort.getResult(0)] = Meaning::Rows;
    meanings[sort.getResults().back()] = Meaning::Pairs;
    for (Operation *op = sort->getNextNode(); op != nullptr; op = op->getNextNode()) {
      if (isa<compute::ViewOp>(op) && Strided(op->getResult(0)).base != op->getResult(0))
        continue;
      auto call = dyn_cast<compute::CallOp>(op);
      const auto isSorted = [&](OpOperand &use) {
        return meaningOf(use.get()) != Meaning::None && (!call || !isUnread(call, use.getOperandNumber()));
      };
      if (llvm::any_of(op->getOpOperands(), isSorted) && (!call || !match(call)))
        return {};
    }
    if (!isGrouped)
      return {};
    // The loop is that over the tokens, so that no cut parts a token from its pairs.
    const Polynomial tokens = pairs.dividedBy(choices).value_or(0);
    for (auto &[call, loop] : found) {
      loop.name = "routed";
      loop.size = tokens;
      for (auto [port, tensor] : llvm::zip_equal(loop.ports, tensorsAtPorts(call)))
        if (port.role == Port::Role::Along)
          port.block = sizesOf(tensor)[port.dim].dividedBy(tokens).value_or(0);
    }
    return std::move(found);
  }

private:
  enum class Meaning : uint8_t {
    None,
    /// The tensor has a row for each pair, in the sorted order.
    Rows,
    /// Likewise, and it holds the number of that pair, or that of its token.
    Pairs,
    Tokens,
    /// It holds how many of the rank's pairs each expert has, or where they end.
    Counts,
  };

  Meaning meaningOf(Value tensor) const { return meanings.lookup(Strided(tensor).base); }

  bool accept(compute::CallOp call, ArrayRef<Port> ports, Meaning ofResult) {
    found[call] = {"", pairs, llvm::to_vector<4>(ports)};
    meanings[call.getResult(0)] = ofResult;
    return ports.size() == call.getInputs().size() + call.getNumResults();
  }

  /// The dimension of a tensor of rows that runs over them.
  std::optional<size_t> rowDimOf(Value tensor) const {
    const Strided seen(tensor);
    const std::optional<Polynomial> row = productOf(sizesOf(seen.base)).dividedBy(pairs);
    const auto cut = row && meaningOf(tensor) == Meaning::Rows ? findDimCut(seen, {pairs, *row}, bounds) : std::nullopt;
    return cut && seen.sizes[cut->dim] == pairs ? std::optional(cut->dim) : std::nullopt;
  }

  bool match(compute::CallOp call) {
    if (!isPlain(call) && !call.getRandomKeyAttr())
      return false;
    const StringRef name = baseNameOf(call);
    const OperandRange inputs = call.getInputs();
    const Meaning first = meaningOf(inputs[0]);
    const Port rows = Port::along(0);
    if (auto matmul = dyn_cast<compute::GroupedMatmulOp>(*call))
      return matchMatmul(matmul);
    if (first == Meaning::Counts)
      return (name == "cumsum" || name == "_to_copy") && accept(call, {Port(), Port()}, Meaning::Counts);
    // Without limits, a histogram would take the data's own.
    if (name == "histc")
      return rowDimOf(inputs[0]) == 0 && realOf(argumentOf(call, 2)) != realOf(argumentOf(call, 3)) &&
             accept(call, {rows, Port()}, Meaning::Counts);
    if (first == Meaning::Pairs) {
      const int64_t divisor = name == "floor_divide" ? integerOf(argumentOf(call, 1)).value_or(0) : 0;
      return divisor > 0 && pairs.dividedBy(divisor) &&
             llvm::is_contained({int64_t{1}, divisor}, std::exchange(choices, divisor)) && findWholeResult(inputs[0]) &&
             accept(call, {rows, rows}, Meaning::Tokens);
    }
    if (inputs.size() > 1 && llvm::is_contained({Meaning::Pairs, Meaning::Tokens}, meaningOf(inputs[1])))
      return first == Meaning::None && matchIndexing(call);
    return matchRowByRow(call);
  }

  bool matchMatmul(compute::GroupedMatmulOp matmul) {
    isGrouped = true;
    if (!matmul.isOfRows() || meaningOf(matmul.getEnds()) != Meaning::Counts)
      return false;
    if (matmul.sumsRows())
      return rowDimOf(matmul.getLhs()) == 1 && rowDimOf(matmul.getRhs()) == 0 &&
             accept(matmul, {Port::along(1), Port::along(0), Port(), {Port::Role::Summed}}, Meaning::None);
    return rowDimOf(matmul.getLhs()) == 0 && meaningOf(matmul.getRhs()) == Meaning::None &&
           accept(matmul, {Port::along(0), Port(), Port(), Port::along(0)}, Meaning::Rows);
  }

  /// The calls that bring rows into the sorted order, and those that put them back.
  bool matchIndexing(compute::CallOp call) {
    const StringRef name = baseNameOf(call);
    const OperandRange inputs = call.getInputs();
    const auto list = dyn_cast_if_present<ArrayAttr>(argumentOf(call, 1));
    const Sizes shape = sizesOf(inputs[0]);
    const int64_t perRow = meaningOf(inputs[1]) == Meaning::Tokens ? choices : 1;
    if ((list ? list.size() != 1 : dimOf(argumentOf(call, 1), shape.size()) != 0) || shape.empty() ||
        shape[0] * perRow != pairs || !findWholeResult(inputs[1]) || sizesOf(inputs[1]).size() != 1)
      return false;
    const SmallVector<Port, 4> ports(inputs.size() + 1, Port::along(0));
    if (name == "index" || name == "index_select")
      return accept(call, ports, Meaning::Rows);
    return llvm::is_contained({"index_put", "index_add", "index_copy"}, name) && inputs.size() == 3 &&
           rowDimOf(inputs[2]) == 0 && sizesOf(inputs[2]).size() == shape.size() && accept(call, ports, Meaning::None);
  }

  bool matchRowByRow(compute::CallOp call) {
    const auto isOverRows = [&](const Loop &loop) {
      return llvm::all_of(llvm::zip(loop.ports, call.getInputs()), [&](const auto &each) {
        const auto &[port, input] = each;
        const bool varies = port.role == Port::Role::Along && Strided(input).strides[port.dim] != 0;
        return varies ? rowDimOf(input) == port.dim : meaningOf(input) == Meaning::None;
      });
    };
    const auto *loop = llvm::find_if(loops.of(call), isOverRows);
    if (loop == loops.of(call).end())
      return false;
    found[call] = *loop;
    // Such a result has only the rows' shape, and so no order.
    if (baseNameOf(call).ends_with("_like"))
      return true;
    for (auto [port, result] :
         llvm::zip_equal(ArrayRef(loop->ports).take_back(call.getNumResults()), call.getResults()))
      meanings[result] = port.role == Port::Role::Along ? Meaning::Rows : Meaning::None;
    return true;
  }

  compute::CallOp sort;
  const FunctionLoops &loops;
  const compute::Bounds &bounds;
  Polynomial pairs;
  /// The experts of each token.
  int64_t choices = 1;
  bool isGrouped = false;
  DenseMap<Value, Meaning> meanings;
  llvm::MapVector<compute::CallOp, Loop> found;
};

} // namespace

Sharding Choice::shardingOf(compute::CallOp call, size_t result) const {
  const Port &port = loop.ports[call.getInputs().size() + result];
  if (port.role != Port::Role::Along)
    return {port.role == Port::Role::Summed ? Sharding::Kind::Partial : Sharding::Kind::Whole};
  return {Sharding::Kind::Split, port.split(cut).cut.times(Strided(call.getResult(result)).strides[port.dim])};
}

FunctionLoops::FunctionLoops(fsdp::FuncOp function, const compute::Bounds &bounds) {
  for (auto call : function.getOps<compute::CallOp>())
    loops[call] = findLoops(call, bounds);
  for (auto call : function.getOps<compute::CallOp>())
    if (llvm::is_contained({"sort", "argsort"}, baseNameOf(call)) && sizesOf(call.getInputs()[0]).size() == 1 &&
        isPlain(call) && bounds.findComputedIn(call).empty())
      addRouting(call, bounds);
}

void FunctionLoops::addRouting(compute::CallOp sort, const compute::Bounds &bounds) {
  SmallVector<compute::CallOp> calls;
  for (auto &[call, loop] : RoutingMatcher(sort, *this, bounds).run()) {
    loops[call] = {std::move(loop)};
    routingNumbers[call] = routings.size();
    calls.push_back(call);
  }
  routings.push_back(std::move(calls));
}

ArrayRef<Loop> FunctionLoops::of(Operation *op) const {
  const auto found = loops.find(op);
  return found == loops.end() ? ArrayRef<Loop>() : found->second;
}

const Loop *FunctionLoops::find(Operation *op, StringRef name) const {
  const Loop *found = llvm::find_if(of(op), [&](const Loop &loop) { return loop.name == name; });
  return found == of(op).end() ? nullptr : found;
}

ArrayRef<compute::CallOp> FunctionLoops::routingOf(Operation *op) const {
  const auto found = routingNumbers.find(op);
  return found == routingNumbers.end() ? ArrayRef<compute::CallOp>() : routings[found->second];
}

} // namespace fsdpc::partition
