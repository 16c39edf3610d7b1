#include "passes/partition/Tokens.h"

#include "passes/analysis/Calls.h"

using namespace mlir;

namespace fsdpc::partition {
namespace {

/// The storage that the ops for which `isSource` holds yield, and all that is computed from it.
DenseSet<Value> findDependents(fsdp::FuncOp function, function_ref<bool(Value)> isSource) {
  DenseSet<Value> found;
  for (Operation &op : *function.getBody()) {
    const bool depends = llvm::any_of(op.getOperands(), [&](Value operand) { return found.contains(operand); });
    for (const Value result : op.getResults())
      if (depends || isSource(result))
        found.insert(result);
  }
  return found;
}

bool isFromCaller(Value tensor) { return isa<fsdp::ReadBatchOp, fsdp::BackwardOp>(tensor.getDefiningOp()); }

DenseSet<Value> findLearned(fsdp::FuncOp function) {
  return findDependents(function, [](Value tensor) {
    return tensor.getDefiningOp<fsdp::ReadParameterOp>() || (isFromCaller(tensor) && isa<FloatType>(dtypeOf(tensor)));
  });
}

} // namespace

Tokens::Tokens(fsdp::FuncOp function, const FunctionLoops &loops, const compute::Bounds &bounds, int64_t ranks,
               bool isFolded)
    : function(function), loops(loops), bounds(bounds), ranks(ranks), isFolded(isFolded),
      learned(findLearned(function)) {
  const DenseSet<Value> ofData = findDependents(function, isFromCaller);
  for (const Value tensor : learned)
    if (ofData.contains(tensor))
      activations.insert(tensor);

  for (auto attention : function.getOps<compute::AnyAttentionOp>())
    for (OpOperand *heads : attention.getQueryKeyAndValue())
      seed(heads->get(), 2);
  spread();
  for (const size_t dim : {1, 0}) {
    for (auto read : function.getOps<fsdp::ReadBatchOp>()) {
      const size_t rank = read.getType().getSizes().size();
      // A sequence is of numbers that name tokens, or of vectors.
      if (dim == 0 ? rank > 0 : rank == (isa<FloatType>(dtypeOf(read)) ? 3U : 2U))
        seed(read, dim);
    }
    spread();
  }
}

const Choice *Tokens::findChoice(Operation *op) const {
  const auto found = choices.find(op);
  return found == choices.end() ? nullptr : &found->second;
}

void Tokens::seed(Value tensor, size_t dim) {
  const Strided seen(tensor);
  if (const auto cut = findStorageCut(seen, {dim, Cut{seen.sizes[dim], 1, isFolded}.canonical(ranks)}, bounds))
    cuts.try_emplace(seen.base, *cut);
}

void Tokens::spread() {
  const auto calls = llvm::to_vector(function.getOps<compute::CallOp>());
  for (bool hasChanged = true; hasChanged;) {
    hasChanged = false;
    for (compute::CallOp call : calls) {
      // A mask has the sequence twice, so an activation knows better which is meant.
      SmallVector<size_t> inputs = llvm::to_vector(llvm::seq(call.getInputs().size()));
      std::ranges::stable_partition(inputs,
                                    [&](size_t input) { return activations.contains(call.getInputs()[input]); });
      hasChanged |= visit(call, inputs);
    }
    for (compute::CallOp call : llvm::reverse(calls))
      hasChanged |= visit(
          call, llvm::to_vector(llvm::seq(call.getInputs().size(), call.getInputs().size() + call.getNumResults())));
  }
}

bool Tokens::visit(compute::CallOp call, ArrayRef<size_t> ports) {
  if (choices.contains(call) || loops.of(call).empty())
    return false;
  const SmallVector<Value> tensors = tensorsAtPorts(call);
  for (const size_t port : ports) {
    const auto known = cuts.find(Strided(tensors[port]).base);
    for (const Loop &loop : known != cuts.end() ? loops.of(call) : ArrayRef<Loop>()) {
      const std::optional<Cut> cut = loop.findCut(port, tensors[port], known->second, bounds);
      if (!cut || loop.name == kVocabulary)
        continue;
      choose(call, {loop, *cut});
      for (const compute::CallOp other : loops.routingOf(call))
        choose(other, {loops.of(other).front(), *cut});
      return true;
    }
  }
  return false;
}

void Tokens::choose(compute::CallOp call, const Choice &choice) {
  choices.try_emplace(call, choice);
  for (auto [port, tensor] : llvm::zip_equal(choice.loop.ports, tensorsAtPorts(call))) {
    const Strided seen(tensor);
    if (port.role == Port::Role::Along && !seen.base.getDefiningOp<fsdp::ReadParameterOp>())
      if (const std::optional<Cut> cut = findStorageCut(seen, port.split(choice.cut), bounds))
        cuts.try_emplace(seen.base, *cut);
  }
}

} // namespace fsdpc::partition
