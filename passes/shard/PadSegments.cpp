#include "passes/Passes.h"

#include <numeric>

using namespace mlir;

namespace fsdpc {

#define GEN_PASS_DEF_PADSEGMENTS
#include "passes/Passes.h.inc"

namespace {

/// The elements that a shard is a multiple of.
int64_t granuleOf(fsdp::SegmentOp segment, const SymbolTable &symbols) {
  if (!segment.getByRows()) {
    int64_t granule = kAlignmentBytes / segment.getType().getElementBytes();
    for (auto name : segment.getParameters().getAsRange<FlatSymbolRefAttr>())
      if (const IntegerAttr block = symbols.lookup<fsdp::ParameterOp>(name.getAttr()).getAlignedAttr())
        granule = std::lcm(granule, block.getInt());
    return granule;
  }
  auto parameter = symbols.lookup<fsdp::ParameterOp>(cast<FlatSymbolRefAttr>(segment.getParameters()[0]).getAttr());
  const SmallVector<int64_t> shape = parameter.getType().getShape();
  return shape.empty() ? 1 : std::max<int64_t>(llvm::product_of(llvm::drop_begin(shape)), 1);
}

struct PadSegmentsPass : impl::PadSegmentsBase<PadSegmentsPass> {
  using Base::Base;

  void runOnOperation() override {
    const int64_t shards = shardSize != 0 ? shardSize : worldSize;
    if (failed(declareMesh(shards))) {
      signalPassFailure();
      return;
    }
    const SymbolTable symbols(getOperation());
    for (auto segment : getOperation().getOps<fsdp::SegmentOp>()) {
      if (segment.getShards())
        continue;
      const compute::TensorType type = segment.getType();
      const int64_t own =
          shards / fsdp::findDeclaration<fsdp::MeshOp>(getOperation()).getSize(segment.getSlabAxis().value_or(""));
      const auto padded = static_cast<int64_t>(llvm::alignTo(type.getNumElements(), own * granuleOf(segment, symbols)));
      segment.setType(compute::TensorType::get(type.getElementType(), {padded}));
      segment.setShards(own);
    }
  }

  LogicalResult declareMesh(int64_t shards) {
    constexpr int64_t kMaxRanks = fsdp::MeshOp::kMaxRanks;
    ModuleOp module = getOperation();
    const int64_t ranks = worldSize;
    if (ranks < 1 || ranks > kMaxRanks)
      return emitError(module.getLoc()) << "the world size must be from 1 to " << kMaxRanks << ", not " << ranks;
    if (shards < 1 || ranks % shards != 0)
      return emitError(module.getLoc()) << "the shard size " << shards << " does not divide the world size " << ranks;
    if (auto mesh = fsdp::findDeclaration<fsdp::MeshOp>(module)) {
      if (mesh.getRanks() != ranks)
        return mesh.emitOpError("has ") << mesh.getRanks() << " ranks, so its segments cannot be padded for " << ranks;
      if (mesh.getShards() != shards || mesh.getResident() != resident)
        return mesh.emitOpError("was padded for another strategy");
      return success();
    }
    auto builder = OpBuilder::atBlockEnd(module.getBody());
    if (auto first = fsdp::findDeclaration<fsdp::SegmentOp>(module))
      builder.setInsertionPoint(first);
    fsdp::MeshOp::create(builder, module.getLoc(), builder.getStrArrayAttr({fsdp::kReplicaAxis, fsdp::kShardAxis}),
                         ArrayRef<int64_t>{ranks / shards, shards}, resident);
    return success();
  }
};

} // namespace
} // namespace fsdpc
