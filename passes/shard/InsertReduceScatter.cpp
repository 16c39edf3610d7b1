#include "passes/Builders.h"
#include "passes/Passes.h"
#include "passes/analysis/Aliases.h"
#include "passes/analysis/Calls.h"
#include "passes/analysis/Layout.h"
#include "passes/analysis/SegmentBuckets.h"
#include "llvm/ADT/MapVector.h"

using namespace mlir;

namespace fsdpc {

#define GEN_PASS_DEF_INSERTREDUCESCATTER
#include "passes/Passes.h.inc"

namespace {

/// The result of a call that is `gradient`, byte for byte, and serves nothing else; or null.
OpResult findWritableProducer(Value gradient) {
  const OpResult whole = findWholeResult(gradient);
  if (!whole || getConsumers(whole).size() != 1)
    return nullptr;
  const Value storage = getStorage(whole);
  return findWholeResult(storage) && compute::typeOf(storage).isStatic() ? whole : nullptr;
}

/// Has the gradient written to its place in `buffer`, and moves `gradient` to just after that.
void writeInto(fsdp::GradientOp gradient, Value buffer, compute::TensorType parameterType) {
  const Location loc = gradient.getValue().getLoc();
  const Value value = gradient.getValue();
  const OpResult producer = findWritableProducer(value);
  // Where the producer adds in place, this is the call that began the sum.
  const OpResult first = producer ? cast<OpResult>(getStorage(producer)) : nullptr;
  OpBuilder builder(gradient.getContext());
  if (producer)
    builder.setInsertionPoint(first.getOwner());
  else
    builder.setInsertionPointAfterValue(value);
  const Value place = fsdp::ParameterViewOp::create(builder, loc, parameterType, gradient.getParameterAttr(), buffer);

  Operation *writer = nullptr;
  if (producer) {
    cast<compute::CallOp>(first.getOwner())
        .setDestination(first.getResultNumber(), createView(builder, place, first.getType()));
    writer = producer.getOwner();
  } else {
    auto copy = compute::CallOp::create(builder, loc, "aten.clone", value, parameterType);
    copy.setDestination(0, place);
    writer = copy;
  }
  gradient->moveAfter(writer);
  gradient.getValueMutable().set(place);
}

/// Moves a view of a whole source, with the views that it rests on, up to where that source is made.
void hoistViews(Value tensor) {
  Operation *view = tensor.getDefiningOp();
  if (!isView(view))
    return;
  hoistViews(view->getOperand(0));
  view->moveAfter(view->getOperand(0).getDefiningOp());
}

void reduceSegment(fsdp::SegmentOp segment, ArrayRef<fsdp::GradientOp> gradients, fsdp::MeshOp mesh) {
  Block *body = gradients.front()->getBlock();
  auto builder = OpBuilder::atBlockBegin(body);
  auto buffer = fsdp::GradientBufferOp::create(builder, segment.getLoc(), fsdp::getGradientType(segment.getType()),
                                               segment.getSymName(), false, nullptr);
  for (auto gradient : gradients) {
    hoistViews(gradient.getValue());
    writeInto(gradient, buffer, gradient.getValue().getType().asRowMajor());
  }

  const auto isEarlier = [](Operation *a, Operation *b) { return a->isBeforeInBlock(b); };
  buffer->moveBefore(*llvm::min_element(buffer->getUsers(), isEarlier));
  Operation *last = *llvm::max_element(gradients, isEarlier);
  builder.setInsertionPointAfter(last);
  fsdp::WaitOp::create(builder, last->getLoc(),
                       createBucketReduction(builder, last->getLoc(), mesh, segment, buffer.getResult()));
}

/// Makes every use of `local` see its sum over the axes.
void sumOver(ArrayAttr axes, Value local) {
  OpBuilder builder(local.getContext());
  builder.setInsertionPointAfterValue(local);
  auto wait = createAllReduce(builder, local.getLoc(), local, axes);
  local.replaceAllUsesExcept(wait.getResult(0), wait.getPending().getDefiningOp());
}

void shardStep(fsdp::OptimizerStepOp step, ArrayRef<fsdp::SegmentOp> segments, fsdp::MeshOp mesh) {
  OpBuilder builder(step.getContext());
  const ArrayAttr names = builder.getArrayAttr(llvm::map_to_vector(
      segments, [](fsdp::SegmentOp segment) -> Attribute { return FlatSymbolRefAttr::get(segment); }));
  step.setSegmentsAttr(names);
  // The first op to read the gradients, which also gives their norm.
  Operation *reader = step;
  for (auto measure : step->getBlock()->getOps<fsdp::GradientSquaresOp>()) {
    measure.setSegmentsAttr(names);
    reader = measure;
  }
  // Each replica has the whole norm, so a rank that is a replica by itself has nothing to add.
  if (mesh.getShards() > 1 || !mesh.hasReplicas())
    sumOver(mesh.getStateAxes(), reader->getResult(0));
  if (!mesh.needsRefresh() || segments.empty())
    return;
  Operation *lastWriter = step;
  for (auto invoke : step->getBlock()->getOps<fsdp::InvokeOp>())
    lastWriter = invoke;
  builder.setInsertionPointAfter(lastWriter);
  fsdp::WaitOp::create(builder, step.getLoc(), createResidentRefresh(builder, step.getLoc(), mesh, segments));
}

void shardUpdate(fsdp::FuncOp function, ArrayRef<fsdp::SegmentOp> reducedSegments, fsdp::MeshOp mesh) {
  for (auto totals : function.getOps<fsdp::TotalsOp>()) {
    if (!totals.getLocal()) {
      totals.setLocal(true);
      sumOver(mesh.getAxes(), totals);
    }
  }
  for (auto step : function.getOps<fsdp::OptimizerStepOp>())
    if (!step.getSegmentsAttr())
      shardStep(step, reducedSegments, mesh);
}

void insertSumOfCounts(fsdp::FuncOp count, fsdp::MeshOp mesh) {
  const auto writes = count.getOps<fsdp::WriteCountsOp>();
  if (writes.empty() || fsdp::findFunction(count->getParentOfType<ModuleOp>(), "sum_counts", count.getVariant()))
    return;
  const Location loc = count.getLoc();
  const compute::TensorType type = (*writes.begin()).getValue().getType();
  OpBuilder builder(count.getContext());
  builder.setInsertionPointAfter(count);
  auto function =
      fsdp::FuncOp::create(builder, loc, "sum_counts", count.getPrecision(), count.getEvaluation(), nullptr);
  builder.createBlock(&function.getRegion());
  const Value stored = fsdp::ReadCountsOp::create(builder, loc, type);
  // The other ranks can read the arena, but not the place where the counts are stored.
  const Value own = compute::CallOp::create(builder, loc, "aten.clone", stored, type).getResult(0);
  fsdp::WriteCountsOp::create(builder, loc, own);
  sumOver(mesh.getAxes(), own);
}

struct InsertReduceScatterPass : impl::InsertReduceScatterBase<InsertReduceScatterPass> {
  void runOnOperation() override {
    ModuleOp module = getOperation();
    const Layout layout(module);
    if (failed(layout.verifyComplete())) {
      signalPassFailure();
      return;
    }
    DenseSet<fsdp::SegmentOp> reduced;
    for (auto function : module.getOps<fsdp::FuncOp>()) {
      llvm::MapVector<fsdp::SegmentOp, SmallVector<fsdp::GradientOp>> gradients;
      for (auto gradient : function.getOps<fsdp::GradientOp>()) {
        const fsdp::SegmentOp segment = layout.lookup(gradient.getParameterAttr()).segment;
        reduced.insert(segment);
        if (!getStorage(gradient.getValue()).getDefiningOp<fsdp::GradientBufferOp>())
          gradients[segment].push_back(gradient);
      }
      for (auto &[segment, ofSegment] : gradients)
        reduceSegment(segment, ofSegment, layout.getMesh());
      eraseDeadOps(function);
    }

    SmallVector<fsdp::SegmentOp> inOrder;
    for (auto segment : module.getOps<fsdp::SegmentOp>())
      if (reduced.contains(segment))
        inOrder.push_back(segment);
    for (auto function : module.getOps<fsdp::FuncOp>())
      shardUpdate(function, inOrder, layout.getMesh());
    for (auto function : llvm::to_vector(module.getOps<fsdp::FuncOp>()))
      if (function.getName() == "count")
        insertSumOfCounts(function, layout.getMesh());
  }
};

} // namespace
} // namespace fsdpc
