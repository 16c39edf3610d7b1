#include "passes/analysis/Buckets.h"

#include "passes/analysis/Aliases.h"

using namespace mlir;

namespace fsdpc {
namespace {

/// The size of the whole tensors that a collective takes or yields.
int64_t bytesOf(Operation *collective) {
  int64_t bytes = 0;
  for (const ValueRange tensors : {ValueRange(collective->getOperands()), ValueRange(getWait(collective).getValues())})
    for (const Value tensor : tensors)
      bytes += compute::typeOf(tensor).getNumElements() * compute::typeOf(tensor).getElementBytes();
  return bytes;
}

bool isSerial(Operation *collective) {
  return cast<fsdp::Collective>(collective).getStream() == fsdp::Stream::Compute && getWait(collective) &&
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
