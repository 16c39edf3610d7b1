#include "passes/Passes.h"
#include "passes/analysis/Liveness.h"

using namespace mlir;

namespace fsdpc {

#define GEN_PASS_DEF_PLANMEMORY
#include "passes/Passes.h.inc"

namespace {

struct Placed {
  const Buffer *buffer;
  int64_t offset;
};

/// The lowest offset at which `buffer` meets no live one. `placed` is sorted by offset.
int64_t findGap(const Buffer &buffer, ArrayRef<Placed> placed) {
  int64_t offset = 0;
  for (const Placed &other : placed) {
    if (!buffer.isLiveWith(*other.buffer))
      continue;
    if (offset + buffer.bytes <= other.offset)
      break;
    offset = std::max(offset, static_cast<int64_t>(llvm::alignTo(other.offset + other.buffer->bytes, kAlignmentBytes)));
  }
  return offset;
}

void plan(fsdp::FuncOp function) {
  SmallVector<Buffer, 0> buffers = findBuffers(function);
  llvm::stable_sort(buffers, [](const Buffer &a, const Buffer &b) { return a.bytes > b.bytes; });

  std::vector<Placed> placed;
  DenseMap<Operation *, SmallVector<int64_t, 2>> offsets;
  int64_t arenaBytes = 0;
  for (const Buffer &buffer : buffers) {
    const int64_t offset = findGap(buffer, placed);
    placed.insert(llvm::partition_point(placed, [&](const Placed &other) { return other.offset <= offset; }),
                  {&buffer, offset});
    offsets.try_emplace(buffer.owner, countSlots(buffer.owner), -1).first->second[buffer.slot] = offset;
    arenaBytes = std::max(arenaBytes, offset + buffer.bytes);
  }
  for (auto &[owner, ofOwner] : offsets)
    setOffsets(owner, ofOwner);
  function.setArenaBytes(llvm::alignTo(arenaBytes, kAlignmentBytes));
}

struct PlanMemoryPass : impl::PlanMemoryBase<PlanMemoryPass> {
  void runOnOperation() override {
    for (auto function : getOperation().getOps<fsdp::FuncOp>())
      plan(function);
  }
};

} // namespace
} // namespace fsdpc
