#include "passes/Passes.h"
#include "passes/analysis/MeshShape.h"

using namespace mlir;

namespace fsdpc {

#define GEN_PASS_DEF_DECLAREMESH
#include "passes/Passes.h.inc"

namespace {

template <typename OpT> OpT findAny(ModuleOp module) {
  OpT found;
  module.walk([&](OpT op) { found = op; });
  return found;
}

/// The choice depends on the declaration alone, so that all programs of a model store it alike.
StringRef slabAxisOf(fsdp::ParameterOp parameter, const MeshShape &shape) {
  const SmallVector<int64_t> sizes = parameter.getType().getShape();
  if (!isa<FloatType>(parameter.getType().getElementType()) || sizes.empty() || *llvm::min_element(sizes) < 2)
    return "";
  if (sizes.size() == 3 && shape.expert > 1)
    return fsdp::kExpertAxis;
  return sizes.size() == 2 && shape.tensor > 1 && sizes[0] >= shape.tensor ? StringRef(fsdp::kTensorAxis) : "";
}

struct DeclareMeshPass : impl::DeclareMeshBase<DeclareMeshPass> {
  using Base::Base;

  llvm::Error check(const MeshShape &shape, int64_t shards) {
    ModuleOp module = getOperation();
    const std::string named = "the mesh " + shape.format() + " has " + std::to_string(shape.ranks()) + " ranks, which ";
    if (worldSize < 1 || worldSize > fsdp::MeshOp::kMaxRanks || worldSize % shape.ranks() != 0)
      return llvm::createStringError(named + "does not divide the world size " + Twine(worldSize));
    if (shards < 1 || worldSize % shards != 0)
      return llvm::createStringError("the shard size " + Twine(shards) + " does not divide the world size " +
                                     Twine(worldSize));
    if (shards % shape.ranks() != 0)
      return llvm::createStringError(named + "does not divide the shard size " + Twine(shards));
    if (fsdp::findDeclaration<fsdp::MeshOp>(module))
      return llvm::createStringError("the program has a mesh already");
    if (findAny<fsdp::ExchangeOp>(module))
      return llvm::createStringError(
          "the model has collectives of its own, which need every rank to run its own micro-batch "
          "from end to end; train it without the mesh " +
          shape.format());
    if (auto marker = findAny<fsdp::BackwardOp>(module);
        marker && !marker.getGradients().empty() && !findAny<fsdp::OutputOp>(module))
      return llvm::createStringError(
          "a step with a separate backward takes no mesh; a fused step and a module call do");
    return llvm::Error::success();
  }

  llvm::Error declare() {
    llvm::Expected<MeshShape> shape = MeshShape::parse(mesh);
    if (!shape)
      return shape.takeError();
    const int64_t shards = shardSize != 0 ? shardSize : worldSize;
    if (llvm::Error error = check(*shape, shards))
      return error;
    ModuleOp module = getOperation();
    SmallVector<StringRef> axes = {fsdp::kReplicaAxis, fsdp::kShardAxis};
    SmallVector<int64_t> sizes = {worldSize / shards, shards / shape->ranks()};
    for (auto [axis, size] : {std::pair<StringRef, int64_t>(fsdp::kExpertAxis, shape->expert),
                              {fsdp::kContextAxis, shape->context},
                              {fsdp::kTensorAxis, shape->tensor}}) {
      if (size > 1) {
        axes.push_back(axis);
        sizes.push_back(size);
      }
    }
    auto builder = OpBuilder::atBlockEnd(module.getBody());
    if (auto first = fsdp::findDeclaration<fsdp::FuncOp>(module))
      builder.setInsertionPoint(first);
    auto declared = fsdp::MeshOp::create(builder, module.getLoc(), builder.getStrArrayAttr(axes), sizes, resident);
    for (auto parameter : module.getOps<fsdp::ParameterOp>()) {
      const StringRef axis = slabAxisOf(parameter, *shape);
      if (axis.empty() || resident || (perParam && declared.getSize(axis) != shards) ||
          (parameter.getStartsFrozen() && !frozenSlabs))
        continue;
      parameter.setSlabAxis(axis);
      parameter.setSlabs(declared.getSize(axis));
    }
    return llvm::Error::success();
  }

  void runOnOperation() override {
    if (failed(reportRefusal(getContext(), declare())))
      signalPassFailure();
  }
};

} // namespace
} // namespace fsdpc
