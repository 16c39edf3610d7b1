#include "passes/Collectives.h"
#include "passes/Passes.h"
#include "passes/analysis/Aliases.h"

using namespace mlir;

namespace fsdpc {

#define GEN_PASS_DEF_BUCKETCOLLECTIVES
#include "passes/Passes.h.inc"

namespace {

TypeRange typesOf(fsdp::AllGatherOp gather) { return gather.getType().getTypes(); }
TypeRange typesOf(fsdp::ReduceScatterOp reduce) { return reduce.getBuffers().getTypes(); }

int64_t bytesOf(TypeRange types) {
  int64_t bytes = 0;
  for (const Type type : types)
    bytes += cast<compute::TensorType>(type).getNumElements() * cast<compute::TensorType>(type).getElementBytes();
  return bytes;
}

/// Splits the serial collectives of one kind into runs that fit a bucket.
template <typename OpT> SmallVector<SmallVector<OpT>> findBuckets(fsdp::FuncOp function, int64_t bucketBytes) {
  SmallVector<SmallVector<OpT>> buckets;
  // Those of the last bucket, or empty when it can take no more.
  DenseSet<Attribute> segments;
  int64_t bytes = 0;
  for (Operation &op : *function.getBody()) {
    auto collective = dyn_cast<OpT>(op);
    const bool isSerial = collective && collective.getStream() == fsdp::Stream::Compute && getWait(&op) &&
                          getWait(&op) == op.getNextNode();
    if (!isSerial) {
      if (collective || isa<fsdp::BackwardOp, fsdp::OptimizerStepOp>(op))
        segments.clear();
      continue;
    }
    const bool repeats =
        llvm::any_of(collective.getSegments(), [&](Attribute name) { return segments.contains(name); });
    if (segments.empty() || repeats || bytes + bytesOf(typesOf(collective)) > bucketBytes) {
      buckets.emplace_back();
      segments.clear();
      bytes = 0;
    }
    buckets.back().push_back(collective);
    segments.insert_range(collective.getSegments());
    bytes += bytesOf(typesOf(collective));
  }
  llvm::erase_if(buckets, [](const auto &bucket) { return bucket.size() == 1; });
  return buckets;
}

void merge(ArrayRef<fsdp::AllGatherOp> bucket) {
  SmallVector<Attribute> segments;
  SmallVector<Type> types;
  for (auto gather : bucket) {
    llvm::append_range(segments, gather.getSegments());
    llvm::append_range(types, typesOf(gather));
  }
  OpBuilder builder(bucket.front());
  ValueRange wholes = createGather(builder, bucket.front()->getLoc(), segments, types).getValues();
  for (auto gather : bucket) {
    auto wait = getWait(gather);
    wait.replaceAllUsesWith(wholes.take_front(wait.getNumResults()));
    wholes = wholes.drop_front(wait.getNumResults());
    wait.erase();
    gather.erase();
  }
}

void merge(ArrayRef<fsdp::ReduceScatterOp> bucket) {
  SmallVector<Attribute> segments;
  SmallVector<Value> buffers;
  for (auto reduce : bucket) {
    llvm::append_range(segments, reduce.getSegments());
    llvm::append_range(buffers, reduce.getBuffers());
  }
  OpBuilder builder(bucket.back());
  createReduceScatter(builder, bucket.back()->getLoc(), segments, buffers);
  for (auto reduce : bucket) {
    getWait(reduce).erase();
    reduce.erase();
  }
}

struct BucketCollectivesPass : impl::BucketCollectivesBase<BucketCollectivesPass> {
  using Base::Base;

  void runOnOperation() override {
    for (auto function : getOperation().getOps<fsdp::FuncOp>()) {
      for (const auto &bucket : findBuckets<fsdp::AllGatherOp>(function, bucketBytes))
        merge(bucket);
      for (const auto &bucket : findBuckets<fsdp::ReduceScatterOp>(function, bucketBytes))
        merge(bucket);
    }
  }
};

} // namespace
} // namespace fsdpc
