// Runs a function's collectives and copies on paper, through each sequence of modes that a step can have.

#include "passes/analysis/Aliases.h"
#include "passes/verify/Checks.h"

#include <map>

using namespace mlir;

namespace fsdpc {
namespace {

using fsdp::Modes;

/// One micro-batch's gradient, as a part of a sum.
struct Term {
  size_t microBatch = 0;
  /// The axes over which the gradient has been summed.
  SmallVector<Attribute, 2> axes = {};
};

/// What a gradient buffer or a gradient shard holds. Without terms, that is garbage.
struct Sum {
  FlatSymbolRefAttr segment;
  SmallVector<Term, 4> terms = {};
  /// The reduction that has used the contents up, if one has.
  Operation *consumer = nullptr;

  bool has(size_t microBatch) const {
    return llvm::any_of(terms, [&](const Term &term) { return term.microBatch == microBatch; });
  }
};

/// How much of its segment's weights a weight buffer holds.
enum class Filled : uint8_t { Nothing, OwnPlace, Whole };

/// Follows one step.
class StepSimulator {
public:
  StepSimulator(fsdp::MeshOp mesh, ArrayRef<Modes> modes) : mesh(mesh), modes(modes) {
    for (auto segment : mesh->getParentOfType<ModuleOp>().getOps<fsdp::SegmentOp>())
      slabAxes[FlatSymbolRefAttr::get(segment)] = segment.getSlabAxisAttr();
  }

  /// `ops` are those of the function that provide, fill or read a segment's buffers or shards.
  LogicalResult run(ArrayRef<Operation *> ops) {
    for (microBatch = 0; microBatch < modes.size(); ++microBatch)
      for (Operation *op : ops)
        if (failed(follow(op)))
          return failure();
    return success(llvm::all_of(opened, [&](const auto &each) { return succeeded(verifyComplete(each.second)); }));
  }

private:
  bool isIn(Modes set) const { return bitEnumContainsAny(set, modes[microBatch]); }

  InFlightDiagnostic reject(Operation *op) const {
    return op->emitOpError("in the mode '") << fsdp::stringifyModes(modes[microBatch]) << "', ";
  }

  LogicalResult follow(Operation *op) {
    if (auto buffer = dyn_cast<fsdp::SegmentBuffer>(op)) {
      if (!buffer.getKept())
        open(buffer);
      return success();
    }
    auto transfer = dyn_cast<fsdp::Transfer>(op);
    if (!transfer)
      return success(
          llvm::all_of(op->getOperands(), [&](Value operand) { return succeeded(readWeights(op, operand)); }));
    if (!isIn(transfer.getModes()))
      return success();
    for (auto [source, target] : llvm::zip_equal(transfer.getSources(), transfer.getTargets()))
      if (failed(moveWeights(transfer, source, target)) || failed(moveGradient(transfer, source, target)))
        return failure();
    return success();
  }

  void open(fsdp::SegmentBuffer buffer) {
    if (isa<fsdp::WeightBufferOp>(buffer.getOperation())) {
      weights.erase(buffer.getOperation());
      return;
    }
    ownPlaces.erase(buffer.getOperation());
    *findSum(buffer->getResult(0)) = {buffer.getSegmentAttr(), {Term{microBatch}}};
    opened.try_emplace(buffer.getSegmentAttr(), buffer);
  }

  LogicalResult readWeights(Operation *op, Value tensor) {
    auto buffer = getStorage(tensor).getDefiningOp<fsdp::WeightBufferOp>();
    const Filled needed = isOwnPlace(tensor) ? Filled::OwnPlace : Filled::Whole;
    if (buffer && weights.lookup(buffer) < needed)
      return reject(op) << "reads " << buffer.getSegmentAttr() << ", which has not been gathered";
    return success();
  }

  bool isOverShards(ArrayAttr axes, Value whole) const {
    return axes == fsdp::MeshOp(mesh).getStateAxes(slabAxes.lookup(fsdp::getSegmentOf(whole)));
  }

  bool isOwnPlace(Value tensor) const {
    auto view = tensor.getDefiningOp<fsdp::ShardViewOp>();
    return view && isOverShards(view.getAxes(), view.getSource()) &&
           view.getSource().getDefiningOp<fsdp::WeightBufferOp>();
  }

  LogicalResult moveWeights(fsdp::Transfer op, Value source, Value target) {
    if (failed(readWeights(op, source)))
      return failure();
    auto buffer = getStorage(target).getDefiningOp<fsdp::WeightBufferOp>();
    if (!buffer)
      return success();
    const std::optional<fsdp::Stored> stored = findStored(source);
    const bool isShard = stored ? stored->isWeights() && stored->tensor == buffer.getSegmentAttr() &&
                                      source.getDefiningOp<fsdp::ReadOp>()
                                : isOwnPlace(source) && getStorage(source) == buffer.getResult();
    const bool isGather = op.getCommunicator() == fsdp::Communicator::Gathers && isOverShards(op.getAxes(), buffer);
    if (!isShard || isIn(op.getAddingModes()) ||
        (isGather ? target != buffer.getResult() : op.getAxes() || !isOwnPlace(target)))
      return reject(op) << "fills a buffer of " << buffer.getSegmentAttr() << " with other than its shards, in order";
    weights[buffer] = std::max(weights.lookup(buffer), isGather ? Filled::Whole : Filled::OwnPlace);
    return success();
  }

  /// The gradient buffer of which a tensor is this rank's own place, or null.
  fsdp::GradientBufferOp findPlaceOwner(Value tensor) const {
    auto view = tensor.getDefiningOp<fsdp::ShardViewOp>();
    return view && isOverShards(view.getAxes(), view.getSource())
               ? view.getSource().getDefiningOp<fsdp::GradientBufferOp>()
               : nullptr;
  }

  /// The contents of a gradient buffer, of the rank's own place in one, or of a gradient shard. It is null for any
  /// other tensor.
  Sum *findSum(Value tensor) {
    if (auto owner = findPlaceOwner(tensor))
      return &ownPlaces.try_emplace(owner, Sum{owner.getSegmentAttr()}).first->second;
    if (auto buffer = tensor.getDefiningOp<fsdp::GradientBufferOp>())
      return &sums.try_emplace(buffer.getOperation(), Sum{buffer.getSegmentAttr()}).first->second;
    const std::optional<fsdp::Stored> stored = findStored(tensor);
    return stored && stored->slot == fsdp::Slot::Gradient ? &shardOf(stored->tensor) : nullptr;
  }

  Sum &shardOf(FlatSymbolRefAttr segment) {
    return sums.try_emplace(segment.getAsOpaquePointer(), Sum{segment}).first->second;
  }

  LogicalResult moveGradient(fsdp::Transfer op, Value source, Value target) {
    Sum *to = findSum(target);
    if (to == nullptr)
      return success();
    Sum *from = findSum(source);
    if (from == nullptr || from->segment != to->segment)
      return reject(op) << "fills the gradient of " << to->segment << " with what is not its gradient buffer";
    if (from->consumer != nullptr)
      return withNote(reject(op) << "reduces " << to->segment << " a second time", from->consumer, "the first is here");
    if (from->terms.empty())
      return reject(op) << "reads a gradient of " << to->segment << " that nothing has written";
    if (isIn(Modes::Early) && findStored(target) && !op.getUpdating())
      return reject(op) << "must apply the update of " << to->segment << ", since no gradient shard is stored";

    SmallVector<Term, 4> terms = from->terms;
    if (op.getCommunicator() == fsdp::Communicator::Reductions) {
      if (failed(sumOverAxes(op, *to, terms)))
        return failure();
      *from = {from->segment, {}, op};
    }
    // A sum that has taken in the shard's earlier terms replaces them.
    if (findPlaceOwner(source) && !isIn(op.getAddingModes()) &&
        llvm::all_of(to->terms, [&](const Term &term) { return from->has(term.microBatch); }))
      to->terms.clear();
    return store(op, terms, *to);
  }

  LogicalResult sumOverAxes(fsdp::Transfer op, const Sum &to, MutableArrayRef<Term> terms) {
    for (Term &term : terms) {
      for (const Attribute axis : op.getAxes()) {
        if (axis == slabAxes.lookup(to.segment))
          return reject(op) << "sums the different slabs of " << to.segment;
        if (llvm::is_contained(term.axes, axis))
          return reject(op) << "sums a gradient of " << to.segment << " over " << axis << " a second time";
        term.axes.push_back(axis);
      }
    }
    return success();
  }

  LogicalResult store(fsdp::Transfer op, ArrayRef<Term> terms, Sum &to) {
    const bool adds = isIn(op.getAddingModes());
    if (adds && to.terms.empty())
      return reject(op) << "adds to a gradient of " << to.segment << " that nothing has written in this step";
    if (llvm::any_of(terms, [&](const Term &term) { return to.has(term.microBatch); }))
      return reject(op) << "takes a micro-batch's gradient of " << to.segment << " a second time";
    if (!adds && !to.terms.empty())
      return reject(op) << "overwrites the gradient of " << to.segment << " from an earlier micro-batch";
    llvm::append_range(to.terms, terms);
    to.consumer = nullptr;
    return success();
  }

  /// Checks that a segment's shard ends as the sum over all micro-batches and all ranks.
  LogicalResult verifyComplete(fsdp::SegmentBuffer buffer) {
    const Sum &shard = shardOf(buffer.getSegmentAttr());
    for (microBatch = 0; microBatch < modes.size(); ++microBatch)
      if (!shard.has(microBatch))
        return reject(buffer) << "holds a gradient of " << shard.segment << " that is never reduced";
    for (const Term &term : shard.terms) {
      microBatch = term.microBatch;
      for (auto [axis, size] : llvm::zip_equal(mesh.getAxes(), mesh.getSizes()))
        if (size > 1 && axis != slabAxes.lookup(shard.segment) && !llvm::is_contained(term.axes, axis))
          return reject(buffer) << "holds a gradient of " << shard.segment << " that is never summed over " << axis;
    }
    return success();
  }

  fsdp::MeshOp mesh;
  ArrayRef<Modes> modes;
  /// By segment.
  DenseMap<Attribute, StringAttr> slabAxes;
  size_t microBatch = 0;
  DenseMap<Operation *, Filled> weights;
  /// By a buffer's op, or by the name of a shard's segment. No entry moves when another is added.
  std::map<const void *, Sum> sums;
  std::map<Operation *, Sum> ownPlaces;
  /// The first buffer of each segment that has a gradient.
  llvm::MapVector<Attribute, fsdp::SegmentBuffer> opened;
};

} // namespace

LogicalResult verifyModes(fsdp::FuncOp function, fsdp::MeshOp mesh) {
  const auto isInWeightBuffer = [](Value operand) {
    return getStorage(operand).getDefiningOp<fsdp::WeightBufferOp>() != nullptr;
  };
  SmallVector<Operation *> ops;
  for (Operation &op : *function.getBody())
    if (isa<fsdp::SegmentBuffer, fsdp::Transfer>(op) ||
        (!isView(&op) && !isa<fsdp::ReshardOp>(op) && llvm::any_of(op.getOperands(), isInWeightBuffer)))
      ops.push_back(&op);

  // A second middle micro-batch meets what a middle one leaves, and so stands for any number of them.
  SmallVector<SmallVector<Modes, 4>, 4> steps = {
      {Modes::Only}, {Modes::First, Modes::Last}, {Modes::First, Modes::Middle, Modes::Middle, Modes::Last}};
  if (!function.getOps<fsdp::AllowUpdatesOp>().empty())
    steps.push_back({Modes::Early});
  return success(
      llvm::all_of(steps, [&](ArrayRef<Modes> modes) { return succeeded(StepSimulator(mesh, modes).run(ops)); }));
}

} // namespace fsdpc
