#include "passes/analysis/Layout.h"

using namespace mlir;

namespace fsdpc {

Layout::Layout(ModuleOp module) : module(module) {
  for (auto segment : module.getOps<fsdp::SegmentOp>())
    for (auto [name, offset] : llvm::zip_equal(segment.getParameters(), segment.getParameterOffsets()))
      places.try_emplace(cast<FlatSymbolRefAttr>(name).getAttr(), Place{segment, offset});
}

LogicalResult Layout::verifyComplete() const {
  ModuleOp program = module;
  for (auto parameter : program.getOps<fsdp::ParameterOp>())
    if (!lookup(parameter.getSymNameAttr()).segment)
      return parameter.emitOpError("is in no segment; run --fsdp-layout-segments first");
  auto mesh = getMesh();
  if (!mesh)
    return emitError(program.getLoc(), "the program has no mesh; run --fsdp-pad-segments first");
  for (auto segment : program.getOps<fsdp::SegmentOp>()) {
    if (segment.getShards() != mesh.getShards())
      return segment.emitOpError("is not padded for the mesh; run --fsdp-pad-segments first");
    for (auto name : segment.getParameters().getAsRange<FlatSymbolRefAttr>())
      if (lookup(name).segment != segment)
        return segment.emitOpError("holds ") << name << ", which another segment holds too";
  }
  return success();
}

} // namespace fsdpc
