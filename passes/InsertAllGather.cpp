#include "passes/Collectives.h"
#include "passes/Passes.h"
#include "passes/analysis/Aliases.h"
#include "passes/analysis/Layout.h"
#include "llvm/ADT/MapVector.h"

using namespace mlir;

namespace fsdpc {

#define GEN_PASS_DEF_INSERTALLGATHER
#include "passes/Passes.h.inc"

namespace {

void gatherSegment(fsdp::SegmentOp segment, ArrayRef<fsdp::ReadParameterOp> reads, bool isResident) {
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
  const auto name = FlatSymbolRefAttr::get(segment);
  const Value whole = isResident
                          ? Value(fsdp::ResidentOp::create(builder, firstUser->getLoc(), segment.getType(), name))
                          : createGather(builder, firstUser->getLoc(), {name}, segment.getType()).getResult(0);
  for (auto [read, use] : uses) {
    builder.setInsertionPoint(use->getOwner());
    rebase(*use, read,
           fsdp::ParameterViewOp::create(builder, read.getLoc(), read.getType(), read.getParameterAttr(), whole));
  }
}

struct InsertAllGatherPass : impl::InsertAllGatherBase<InsertAllGatherPass> {
  void runOnOperation() override {
    const Layout layout(getOperation());
    if (failed(layout.verifyComplete())) {
      signalPassFailure();
      return;
    }
    const bool isResident = layout.getMesh().getResident();
    for (auto function : getOperation().getOps<fsdp::FuncOp>()) {
      llvm::MapVector<fsdp::SegmentOp, SmallVector<fsdp::ReadParameterOp>> reads;
      for (auto read : function.getOps<fsdp::ReadParameterOp>())
        reads[layout.lookup(read.getParameterAttr()).segment].push_back(read);
      for (auto &[segment, ofSegment] : reads)
        gatherSegment(segment, ofSegment, isResident);
      eraseDeadOps(function);
    }
  }
};

} // namespace
} // namespace fsdpc
