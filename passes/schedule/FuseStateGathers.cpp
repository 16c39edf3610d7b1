#include "passes/Builders.h"
#include "passes/Passes.h"
#include "passes/analysis/Buckets.h"

using namespace mlir;

namespace fsdpc {

#define GEN_PASS_DEF_FUSESTATEGATHERS
#include "passes/Passes.h.inc"

namespace {

void fuse(const Bucket &bucket) {
  SmallVector<Attribute> states;
  SmallVector<Type> types;
  for (Operation *op : bucket) {
    auto gather = cast<fsdp::StateGatherOp>(op);
    llvm::append_range(states, gather.getStates());
    llvm::append_range(types, gather.getType().getTypes());
  }
  OpBuilder builder(bucket.front());
  replaceBucket(bucket, createStateGather(builder, bucket.front()->getLoc(), states, types).getValues());
}

struct FuseStateGathersPass : impl::FuseStateGathersBase<FuseStateGathersPass> {
  using Base::Base;

  void runOnOperation() override {
    for (auto function : getOperation().getOps<fsdp::FuncOp>())
      for (const Bucket &bucket : findBuckets(function, llvm::IsaPred<fsdp::StateGatherOp>, bucketBytes))
        fuse(bucket);
  }
};

} // namespace
} // namespace fsdpc
