#include "passes/Builders.h"
#include "passes/Passes.h"
#include "passes/analysis/Buckets.h"

using namespace mlir;

namespace fsdpc {

#define GEN_PASS_DEF_BUCKETCOLLECTIVES
#include "passes/Passes.h.inc"

namespace {

void mergeGathers(const Bucket &bucket) {
  SmallVector<Attribute> segments;
  SmallVector<Type> types;
  for (Operation *op : bucket) {
    auto gather = cast<fsdp::AllGatherOp>(op);
    llvm::append_range(segments, gather.getSegments());
    llvm::append_range(types, gather.getType().getTypes());
  }
  OpBuilder builder(bucket.front());
  replaceBucket(bucket, createGather(builder, bucket.front()->getLoc(), segments, types).getValues());
}

void mergeReductions(const Bucket &bucket) {
  SmallVector<Attribute> segments;
  SmallVector<Value> buffers;
  for (Operation *op : bucket) {
    auto reduce = cast<fsdp::ReduceScatterOp>(op);
    llvm::append_range(segments, reduce.getSegments());
    llvm::append_range(buffers, reduce.getBuffers());
  }
  OpBuilder builder(bucket.back());
  createReduceScatter(builder, bucket.back()->getLoc(), segments, buffers,
                      cast<fsdp::ReduceScatterOp>(bucket.back()).getAcrossReplicas());
  replaceBucket(bucket, {});
}

struct BucketCollectivesPass : impl::BucketCollectivesBase<BucketCollectivesPass> {
  using Base::Base;

  void runOnOperation() override {
    for (auto function : getOperation().getOps<fsdp::FuncOp>()) {
      for (const Bucket &bucket : findBuckets(function, llvm::IsaPred<fsdp::AllGatherOp>, bucketBytes))
        mergeGathers(bucket);
      for (const Bucket &bucket : findBuckets(function, llvm::IsaPred<fsdp::ReduceScatterOp>, bucketBytes))
        mergeReductions(bucket);
    }
  }
};

} // namespace
} // namespace fsdpc
