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
  for (const Value input : call.getInputs())
    writers.insert(skipViews(input).getDefiningOp());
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
  const Value source = skipViews(tensor);
  return cloneViews(builder, tensor, source, source);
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
  Value pending;
  if (auto dispatch = dyn_cast<compute::DispatchCallOp>(*call)) {
    pending = fsdp::DispatchOp::create(builder, type, dispatch.goesBack(), sent, viewAgain(builder, dispatch.getEnds()),
                                       dispatch.getRoute(), nullptr);
  } else {
    auto shuffle = cast<compute::ShuffleCallOp>(*call);
    pending = fsdp::ShuffleOp::create(builder, type, sent, shuffle.getAxis().getValue(), shuffle.getJoined(),
                                      shuffle.foldsJoined(), shuffle.getSplit(), shuffle.foldsSplit(),
                                      shuffle.idleSendsZeros(), nullptr);
  }
  builder.setInsertionPoint(call);
  const Value result = fsdp::WaitOp::create(builder, pending).getResult(0);
  // A rank that has failed makes no copy, and must still know what its dispatches send.
  call.getResult(0).replaceUsesWithIf(result, [](OpOperand &use) {
    auto user = dyn_cast<compute::DispatchCallOp>(use.getOwner());
    return user && &use == &user.getEndsMutable();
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
        if (auto shuffle = dyn_cast<compute::ShuffleCallOp>(*call); shuffle && !shuffle.getAxis()) {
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
