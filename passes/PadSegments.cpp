#include "passes/Passes.h"

using namespace mlir;

namespace fsdpc {

#define GEN_PASS_DEF_PADSEGMENTS
#include "passes/Passes.h.inc"

namespace {

struct PadSegmentsPass : impl::PadSegmentsBase<PadSegmentsPass> {
  using Base::Base;

  void runOnOperation() override {
    if (failed(declareMesh())) {
      signalPassFailure();
      return;
    }
    for (auto segment : getOperation().getOps<fsdp::SegmentOp>()) {
      if (segment.getShards())
        continue;
      const compute::TensorType type = segment.getType();
      const int64_t unit = worldSize * (kAlignmentBytes / type.getElementBytes());
      const auto padded = static_cast<int64_t>(llvm::alignTo(type.getNumElements(), unit));
      segment.setType(compute::TensorType::get(type.getElementType(), {padded}));
      segment.setShards(worldSize);
    }
  }

  LogicalResult declareMesh() {
    constexpr int64_t kMostRanks = int64_t{1} << 20;
    ModuleOp module = getOperation();
    if (worldSize < 1 || worldSize > kMostRanks)
      return emitError(module.getLoc()) << "the world size must be from 1 to " << kMostRanks << ", not "
                                        << worldSize.getValue();
    if (auto mesh = fsdp::findDeclaration<fsdp::MeshOp>(module)) {
      if (mesh.getRanksAttr().getInt() != worldSize)
        return mesh.emitOpError("has ") << mesh.getRanks() << " ranks, so its segments cannot be padded for "
                                        << worldSize.getValue();
      return success();
    }
    auto builder = OpBuilder::atBlockEnd(module.getBody());
    if (auto first = fsdp::findDeclaration<fsdp::SegmentOp>(module))
      builder.setInsertionPoint(first);
    fsdp::MeshOp::create(builder, module.getLoc(), worldSize);
    return success();
  }
};

} // namespace
} // namespace fsdpc
