#include "passes/analysis/Layout.h"

using namespace mlir;

namespace fsdpc {

Layout::Layout(ModuleOp module) : module(module), mesh(fsdp::findDeclaration<fsdp::MeshOp>(module)) {
  for (auto segment : module.getOps<fsdp::SegmentOp>())
    for (auto [name, offset] : llvm::zip_equal(segment.getParameters(), segment.getParameterOffsets()))
      places.try_emplace(cast<FlatSymbolRefAttr>(name).getAttr(), Place{segment, offset});
  for (auto parameter : module.getOps<fsdp::ParameterOp>())
    if (const auto place = places.find(parameter.getSymNameAttr()); place != places.end() && parameter.getSlabs())
      place->second.slabElements = parameter.getSlabType().getNumElements();
}

Layout::Split Layout::splitOf(FlatSymbolRefAttr parameter, int64_t elements) const {
  Place place = lookup(parameter);
  const int64_t shards = getMesh().getShards();
  if (shards == 1)
    return {elements, elements, 0};
  Split split{elements, fsdp::getShardType(place.segment, fsdp::Slot::Weights).getNumElements(), place.offsetElements};
  if (const StringAttr axis = place.segment.getSlabAxisAttr()) {
    split.slabElements = place.slabElements;
    split.slabStride = getMesh().getGroupAlong(axis).stride;
    split.slabs = getMesh().getSize(axis);
  }
  return split;
}

SmallVector<int64_t> Layout::Split::listed(int64_t times, bool inFull) const {
  SmallVector<int64_t> numbers = {size * times, offset * times};
  if (inFull || slabElements > 0)
    numbers.append({slabElements * times, slabStride, slabs});
  return numbers;
}

Layout::Split Layout::splitEvenly(int64_t elements) const {
  return {elements, llvm::divideCeilSigned(elements, getMesh().getShards()), 0};
}

int64_t Layout::blockElementsOf(fsdp::ParameterOp parameter) const {
  const auto block = static_cast<int64_t>(parameter.getAligned().value_or(1));
  const Split split = splitOf(FlatSymbolRefAttr::get(parameter), parameter.getType().getNumElements());
  return split.size % block == 0 && split.offset % block == 0 && split.slabElements % block == 0 ? block : 1;
}

int64_t Layout::maxReplicatedElements(fsdp::ParameterOp parameter) {
  // A matrix's statistics of rows or of columns are below this, and a preconditioner of one of its sides is above.
  return std::max<int64_t>(parameter.getType().getNumElements() / 8, 1024);
}

Layout::Share Layout::shareOf(fsdp::StateOp state, fsdp::ParameterOp parameter) const {
  const int64_t elements = state.getType().getNumElements();
  if (state.getOnHost() || state.getNumber())
    return Share::Whole;
  if (elements == parameter.getType().getNumElements())
    return Share::Elements;
  if (elements * blockElementsOf(parameter) == parameter.getType().getNumElements())
    return Share::Blocks;
  return elements <= maxReplicatedElements(parameter) ? Share::Whole : Share::Even;
}

DenseI64ArrayAttr Layout::splitOf(fsdp::StateOp state, fsdp::ParameterOp parameter) const {
  const Share share = shareOf(state, parameter);
  const int64_t elements = state.getType().getNumElements();
  if (share == Share::Whole || elements == 0 || getMesh().getShards() == 1)
    return nullptr;
  const Split split = share == Share::Even ? splitEvenly(elements)
                                           : splitOf(state.getParameterAttr(), parameter.getType().getNumElements())
                                                 .inBlocksOf(share == Share::Blocks ? blockElementsOf(parameter) : 1);
  return DenseI64ArrayAttr::get(state.getContext(), split.listed());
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
    if (!segment.getShards() ||
        segment.getShardsAttr().getInt() * mesh.getSize(segment.getSlabAxis().value_or("")) != mesh.getShards())
      return segment.emitOpError("is not padded for the mesh; run --fsdp-pad-segments first");
    for (auto name : segment.getParameters().getAsRange<FlatSymbolRefAttr>())
      if (lookup(name).segment != segment)
        return segment.emitOpError("holds ") << name << ", which another segment holds too";
  }
  return success();
}

} // namespace fsdpc
