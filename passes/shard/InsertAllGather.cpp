#include "passes/Builders.h"
#include "passes/Passes.h"
#include "passes/analysis/Aliases.h"
#include "passes/analysis/Layout.h"
#include "passes/analysis/SegmentBuckets.h"
#include "llvm/ADT/MapVector.h"

using namespace mlir;

namespace fsdpc {

#define GEN_PASS_DEF_INSERTALLGATHER
#include "passes/Passes.h.inc"

namespace {

void gatherSegment(fsdp::SegmentOp segment, ArrayRef<fsdp::ReadParameterOp> reads, fsdp::MeshOp mesh, bool mayOffload) {
  SmallVector<std::pair<fsdp::ReadParameterOp, OpOperand *>> uses;
  Operation *firstUser = nullptr;
  for (auto read : reads) {
    for (OpOperand *use : getConsumers(read)) {
      uses.emplace_back(read, use);
      Operation *user = read->getBlock()->findAncestorOpInBlock(*use->getOwner());
      if (firstUser == nullptr || user->isBeforeInBlock(firstUser))
        firstUser = user;
    }
  }
  if (firstUser == nullptr)
    return;

  OpBuilder builder(firstUser);
  const Location loc = firstUser->getLoc();
  const bool readsBf16 =
      segment.getType().getElementType().isF32() &&
      llvm::all_of(reads, [](fsdp::ReadParameterOp read) { return read.getType().getElementType().isBF16(); });
  const bool readsCopy = readsBf16 && segment.getRounded();
  const bool readsStored = readsCopy || (!readsBf16 && !mayOffload && segment.getWeightsIn() == fsdp::Space::Device);
  const bool isResident = readsStored ? mesh.storesWhole() : mesh.getResident();
  const bool isRounded = isResident ? readsCopy : readsBf16;
  const compute::TensorType type =
      isRounded ? segment.getType().withElementType(builder.getBF16Type()) : segment.getType();
  Value whole;
  if (isResident) {
    whole = fsdp::ResidentOp::create(builder, loc, type, isRounded ? fsdp::Slot::Rounded : fsdp::Slot::Weights,
                                     segment.getSymName());
  } else {
    const GatheredBucket gathered = createBucketGather(builder, loc, mesh, segment, type);
    fsdp::WaitOp::create(builder, loc, gathered.pending);
    whole = gathered.buffers.front();
  }
  for (auto [read, use] : uses) {
    builder.setInsertionPoint(use->getOwner());
    Value parameter = fsdp::ParameterViewOp::create(
        builder, read.getLoc(), read.getType().withElementType(type.getElementType()), read.getParameterAttr(), whole);
    // Each use rounds for itself, so that no second copy of the model waits for backward.
    if (parameter.getType() != read.getType())
      parameter = createCast(builder, read.getLoc(), parameter, read.getType()).getResult(0);
    rebase(*use, read, parameter);
  }
}

struct InsertAllGatherPass : impl::InsertAllGatherBase<InsertAllGatherPass> {
  using Base::Base;

  void runOnOperation() override {
    const Layout layout(getOperation());
    if (failed(layout.verifyComplete())) {
      signalPassFailure();
      return;
    }
    for (auto function : getOperation().getOps<fsdp::FuncOp>()) {
      llvm::MapVector<fsdp::SegmentOp, SmallVector<fsdp::ReadParameterOp>> reads;
      for (auto read : function.getOps<fsdp::ReadParameterOp>())
        reads[layout.lookup(read.getParameterAttr()).segment].push_back(read);
      for (auto &[segment, ofSegment] : reads)
        gatherSegment(segment, ofSegment, layout.getMesh(), mayOffload);
      eraseDeadOps(function);
    }
  }
};

} // namespace
} // namespace fsdpc
