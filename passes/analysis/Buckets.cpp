#include "passes/analysis/Buckets.h"

#include "passes/analysis/Aliases.h"

using namespace mlir;

namespace fsdpc {
namespace {

int64_t bytesOf(Operation *collective) { return cast<fsdp::Asynchronous>(collective).getMovedBytes(); }

bool isSerial(Operation *collective) {
  return cast<fsdp::Asynchronous>(collective).getStream() == fsdp::Stream::Compute && getWait(collective) &&
         getWait(collective) == collective->getNextNode();
}

} // namespace

SmallVector<Bucket> findBuckets(fsdp::FuncOp function, function_ref<bool(Operation *)> isOfKind, int64_t bucketBytes) {
  SmallVector<Bucket> buckets;
  // These two describe the last bucket.
  bool isOpen = false;
  int64_t bytes = 0;
  for (Operation &op : *function.getBody()) {
    if (!isOfKind(&op) || !isSerial(&op)) {
      isOpen &= !isOfKind(&op) && !isa<fsdp::BackwardOp, fsdp::OptimizerStepOp>(op);
      continue;
    }
    if (!isOpen || bytes + bytesOf(&op) > bucketBytes) {
      buckets.emplace_back();
      isOpen = true;
      bytes = 0;
    }
    buckets.back().push_back(&op);
    bytes += bytesOf(&op);
  }
  llvm::erase_if(buckets, [](const Bucket &bucket) { return bucket.size() == 1; });
  return buckets;
}

void replaceBucket(const Bucket &bucket, ValueRange tensors) {
  for (Operation *collective : bucket) {
    auto wait = getWait(collective);
    wait.replaceAllUsesWith(tensors.take_front(wait.getNumResults()));
    tensors = tensors.drop_front(wait.getNumResults());
    wait.erase();
    collective->erase();
  }
}

} // namespace fsdpc
