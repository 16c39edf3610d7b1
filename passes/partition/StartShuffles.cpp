#include "passes/Passes.h"
#include "passes/analysis/Aliases.h"
#include "passes/analysis/Calls.h"

using namespace mlir;

namespace fsdpc {

#define GEN_PASS_DEF_STARTSHUFFLES
#include "passes/Passes.h.inc"

namespace {

/// A collective starts at most so many matmuls early, since its result takes memory from then on.
constexpr int kMatmulsAhead = 2;

/// The earliest op before which a call could start. Collectives keep their order.
Operation *findStart(compute::CallOp call) {
  DenseSet<Operation *> writers;
  for (Value input : call.getInputs()) {
    while (isView(input.getDefiningOp()))
      input = input.getDefiningOp()->getOperand(0);
    writers.insert(input.getDefiningOp());
  }
  Operation *start = call;
  for (int matmuls = 0; start->getPrevNode() != nullptr && matmuls < kMatmulsAhead; start = start->getPrevNode()) {
    Operation *previous = start->getPrevNode();
    auto other = dyn_cast<compute::CallOp>(previous);
    if (writers.contains(previous) || isa<fsdp::BackwardOp, fsdp::Asynchronous>(previous) ||
        (other && other.getBindsAttr()))
      break;
    matmuls += isa<compute::MatmulOp, compute::GroupedMatmulOp, compute::AnyAttentionOp>(previous) ? 1 : 0;
  }
  return start;
}

/// The same tensor, through views that are made at the builder's place.
Value viewAgain(OpBuilder &builder, Value tensor) {
  if (!isView(tensor.getDefiningOp()))
    return tensor;
  const Value source = viewAgain(builder, tensor.getDefiningOp()->getOperand(0));
  Operation *view = builder.clone(*tensor.getDefiningOp());
  view->setOperand(0, source);
  return view->getResult(0);
}

Value copyOf(OpBuilder &builder, Value tensor) {
  return compute::CallOp::create(builder, tensor.getLoc(), "aten.clone", tensor, tensor.getType()).getResult(0);
}

void start(compute::CallOp call, const DenseSet<Value> &returned) {
  ImplicitLocOpBuilder builder(call.getLoc(), findStart(call));
  // The other ranks can read only the arena.
  Value sent = viewAgain(builder, call.getInputs()[0]);
  if (const Value storage = getStorage(sent);
      returned.contains(storage) ||
      !isa_and_present<compute::CallOp, fsdp::WaitOp, fsdp::ReadParameterOp>(storage.getDefiningOp()))
    sent = copyOf(builder, sent);
  const auto type = builder.getType<fsdp::PendingType>(call.getResult(0).getType());
  const auto number = [&](size_t argument) { return integerOf(argumentOf(call, argument)).value_or(0); };
  Value pending;
  if (compute::kindOf(call) == compute::Kind::Dispatch)
    pending = fsdp::DispatchOp::create(builder, type, number(3) != 0, sent, viewAgain(builder, call.getInputs()[1]),
                                       number(2), nullptr);
  else
    pending = fsdp::ShuffleOp::create(builder, type, sent, cast<StringAttr>(argumentOf(call, 1)).getValue(), number(2),
                                      number(3) != 0, cast_if_present<IntegerAttr>(argumentOf(call, 4)), number(5) != 0,
                                      number(6) != 0, nullptr);
  builder.setInsertionPoint(call);
  const Value result = fsdp::WaitOp::create(builder, pending).getResult(0);
  // A rank that has failed makes no copy, and must still know what its dispatches send.
  call.getResult(0).replaceUsesWithIf(result, [](OpOperand &use) {
    return compute::kindOf(use.getOwner()) == compute::Kind::Dispatch && use.getOperandNumber() == 1;
  });
  call.getResult(0).replaceAllUsesWith(returned.contains(call.getResult(0)) ? copyOf(builder, result) : result);
  call.erase();
}

/// Moves a wait down to the first op that needs its result, but not out of forward.
void delay(fsdp::WaitOp wait) {
  const SmallVector<OpOperand *> uses = getConsumers(wait.getResult(0));
  Operation *end = wait->getNextNode();
  while (!uses.empty() && end != uses[0]->getOwner() && !isa<fsdp::BackwardOp>(end))
    end = end->getNextNode();
  if (uses.empty())
    return;
  for (OpOperand *use : uses)
    rebase(*use, wait.getResult(0), wait.getResult(0));
  while (end->getPrevNode() != wait && isView(end->getPrevNode()))
    end = end->getPrevNode();
  wait->moveBefore(end);
}

struct StartShufflesPass : impl::StartShufflesBase<StartShufflesPass> {
  void runOnOperation() override {
    for (auto function : getOperation().getOps<fsdp::FuncOp>()) {
      const auto calls = llvm::filter_to_vector(function.getOps<compute::CallOp>(), isCollectiveCall);
      if (calls.empty())
        continue;
      DenseSet<Value> returned;
      returned.insert_range(llvm::map_range(function.getReturned(), getStorage));
      for (compute::CallOp call : calls) {
        if (compute::kindOf(call) == compute::Kind::Shuffle && !isa_and_present<StringAttr>(argumentOf(call, 1))) {
          call.emitOpError("needs the name of an axis");
          signalPassFailure();
          return;
        }
        start(call, returned);
      }
      for (auto wait : llvm::to_vector(function.getOps<fsdp::WaitOp>()))
        if (wait.getNumResults() == 1)
          delay(wait);
      eraseDeadOps(function);
    }
  }
};

} // namespace
} // namespace fsdpc
