#include "mlir/IR/IRMapping.h"
#include "passes/Passes.h"
#include "passes/analysis/Aliases.h"
#include "passes/analysis/Calls.h"

using namespace mlir;

namespace fsdpc {

#define GEN_PASS_DEF_SPLITBACKWARD
#include "passes/Passes.h.inc"

namespace {

/// Replaces a function's `fsdp.output`s with a return of their tensors, and then of `saved`.
void returnOutputs(fsdp::FuncOp function, ArrayRef<Value> saved) {
  SmallVector<Value> results;
  SmallVector<Attribute> names;
  for (auto output : llvm::to_vector(function.getOps<fsdp::OutputOp>())) {
    Value whole = findWholeResult(output.getValue());
    const bool isOwn = whole && compute::typeOf(whole).isRowMajor() && dtypeOf(whole) == dtypeOf(output.getValue()) &&
                       !llvm::is_contained(saved, whole) && !llvm::is_contained(results, whole);
    if (!isOwn) {
      OpBuilder builder(output);
      whole = compute::CallOp::create(builder, output.getLoc(), "aten.clone", output.getValue(),
                                      output.getValue().getType().asRowMajor())
                  .getResult(0);
    }
    results.push_back(whole);
    names.push_back(output.getNameAttr());
    output.erase();
  }
  llvm::append_range(results, saved);
  auto builder = OpBuilder::atBlockEnd(function.getBody());
  fsdp::ReturnOp::create(builder, function.getLoc(), results, builder.getArrayAttr(names));
  eraseDeadOps(function);
}

/// Turns a function into `forward`, and copies the ops after its marker into a new function, `backward`.
class Splitter {
public:
  Splitter(fsdp::BackwardOp marker, const SymbolTable &symbols)
      : forward(marker->getParentOfType<fsdp::FuncOp>()), marker(marker), symbols(symbols), inForward(marker),
        inBackward(marker.getContext()) {}

  LogicalResult run() {
    eraseDeadOps(forward);
    if (failed(verifySplittable()))
      return failure();
    const SmallVector<Operation *> tail =
        llvm::to_vector(llvm::make_pointer_range(llvm::make_range(++marker->getIterator(), forward.getBody()->end())));
    const bool isCall = !forward.getOps<fsdp::OutputOp>().empty();
    const fsdp::FuncOp backward = beginBackward(isCall ? fsdp::kCallBackward : fsdp::kBackward);
    // A forward that no backward follows must leave the step's accumulators alone, so backward adds to them.
    SmallVector<Attribute> names;
    for (auto tally : llvm::to_vector(forward.getOps<fsdp::TallyOp>())) {
      const Value sum = addResult(tally.getSum());
      const Value count = addResult(tally.getCount());
      fsdp::TallyOp::create(inBackward, tally.getLoc(), tally.getName(), sum, count);
      names.append(
          {inForward.getStringAttr(tally.getName() + "/sum"), inForward.getStringAttr(tally.getName() + "/count")});
      tally.erase();
    }
    for (Operation *op : tail)
      if (isa<compute::CallOp, fsdp::GradientOp, fsdp::OutputOp>(op))
        copyToBackward(op);

    // What is left after the marker is the writes of buffers, with the views and reads that they need.
    for (Operation *op : llvm::reverse(tail))
      if (!isa<fsdp::WriteBufferOp>(op) && (op->use_empty() || isa<compute::CallOp>(op)))
        op->erase();
    const Location loc = marker.getLoc();
    marker.erase();
    forward.setName(isCall ? fsdp::kCallForward : fsdp::kForward);
    if (isCall) {
      returnOutputs(forward, results);
      returnOutputs(backward, {});
      return success();
    }
    inForward.setInsertionPointToEnd(forward.getBody());
    fsdp::ReturnOp::create(inForward, loc, results, inForward.getArrayAttr(names));
    eraseDeadOps(forward);
    return success();
  }

private:
  bool isInBackward(Value storage) {
    return storage.getDefiningOp() == marker ||
           (storage.getDefiningOp<compute::CallOp>() && marker->isBeforeInBlock(storage.getDefiningOp()));
  }

  bool canSplit(Operation *op) {
    if (auto call = dyn_cast<compute::CallOp>(op))
      return call.getDestinations().empty() && !call.getOffsetsAttr();
    if (isa<fsdp::GradientOp>(op))
      return marker->isBeforeInBlock(op);
    return op == marker || isa<fsdp::TallyOp, fsdp::WriteBufferOp, fsdp::OutputOp>(op) || wouldOpBeTriviallyDead(op);
  }

  LogicalResult verifySplittable() {
    if (marker.getGradients().empty())
      return marker.emitOpError("yields no gradient; run --fsdp-prepare-split first");
    if (forward.getBody()->getNumArguments() > 0)
      return forward.emitOpError("has arguments, so it cannot be split");
    fsdp::WriteBufferOp lastWrite;
    for (Operation &op : *forward.getBody()) {
      if (isa<fsdp::ExchangeOp>(op))
        return op.emitOpError("needs all ranks in the same forward and backward, so it must be in a fused step");
      if (!canSplit(&op))
        return op.emitOpError("cannot be split; run this pass before --fsdp-accumulate-in-place and the sharding");
      if (auto tally = dyn_cast<fsdp::TallyOp>(op); tally && marker->isBeforeInBlock(tally))
        return tally.emitOpError("must stand in forward");
      auto write = dyn_cast<fsdp::WriteBufferOp>(op);
      lastWrite = write ? write : lastWrite;
      if (write ? isInBackward(getStorage(write.getValue())) : lastWrite && isa<compute::CallOp>(op))
        return lastWrite.emitOpError("must write a tensor of forward, after the last call");
    }
    return success();
  }

  fsdp::FuncOp beginBackward(StringRef name) {
    inBackward.setInsertionPointAfter(forward);
    auto backward = cast<fsdp::FuncOp>(inBackward.cloneWithoutRegions(*forward.getOperation()));
    backward.setName(name);
    Block *body = inBackward.createBlock(&backward.getRegion());
    for (const Value gradient : marker.getGradients())
      seen.map(gradient, body->addArgument(gradient.getType(), gradient.getLoc()));
    return backward;
  }

  /// Makes `tensor` forward's next result, and returns backward's argument for it. A call writes its result straight to
  /// the caller's memory. Anything else is copied there, before forward writes any buffer.
  Value addResult(Value tensor) {
    const Value argument = inBackward.getBlock()->addArgument(tensor.getType(), tensor.getLoc());
    if (tensor.getDefiningOp<compute::CallOp>() && !seen.contains(tensor)) {
      results.push_back(tensor);
    } else {
      Operation *source = tensor.getDefiningOp();
      if (marker->isBeforeInBlock(source))
        source->moveBefore(marker);
      results.push_back(
          compute::CallOp::create(inForward, tensor.getLoc(), "aten.clone", tensor, tensor.getType()).getResult(0));
    }
    seen.map(tensor, argument);
    return argument;
  }

  /// Whether backward finds the same contents there as forward did, whatever other forwards have run in between.
  bool isStable(Operation *read) const {
    auto buffer = dyn_cast<fsdp::ReadBufferOp>(read);
    return buffer ? symbols.lookup<fsdp::BufferOp>(buffer.getBuffer()).getConstant() : isa<fsdp::ReadParameterOp>(read);
  }

  /// The value in backward for one of the old function.
  Value findInBackward(Value tensor) {
    if (const Value found = seen.lookupOrNull(tensor))
      return found;
    Operation *op = tensor.getDefiningOp();
    return isView(op) || isStable(op) ? copyToBackward(op)->getResult(0) : addResult(tensor);
  }

  Operation *copyToBackward(Operation *op) {
    for (const Value operand : op->getOperands())
      findInBackward(operand);
    Operation *copy = inBackward.clone(*op, seen);
    // A gradient is written into its segment's buffer by a call of the same function.
    if (isa<fsdp::GradientOp>(copy) && isa<BlockArgument>(getStorage(copy->getOperand(0)))) {
      OpBuilder builder(copy);
      const Value saved = copy->getOperand(0);
      copy->setOperand(
          0, compute::CallOp::create(builder, saved.getLoc(), "aten.clone", saved, compute::typeOf(saved).asRowMajor())
                 .getResult(0));
    }
    return copy;
  }

  fsdp::FuncOp forward;
  fsdp::BackwardOp marker;
  const SymbolTable &symbols;
  /// These insert before the marker, and at the end of `backward`.
  OpBuilder inForward;
  OpBuilder inBackward;
  SmallVector<Value> results;
  IRMapping seen;
};

struct SplitBackwardPass : impl::SplitBackwardBase<SplitBackwardPass> {
  void runOnOperation() override {
    const SymbolTable symbols(getOperation());
    for (auto function : llvm::to_vector(getOperation().getOps<fsdp::FuncOp>())) {
      if (auto markers = function.getOps<fsdp::BackwardOp>(); !markers.empty()) {
        if (failed(Splitter(*markers.begin(), symbols).run()))
          signalPassFailure();
      } else if (!function.getOps<fsdp::OutputOp>().empty()) {
        function.setName(fsdp::kCallForward);
        returnOutputs(function, {});
      }
    }
  }
};

} // namespace
} // namespace fsdpc
