#include "passes/analysis/Spaces.h"

#include "passes/analysis/Aliases.h"

using namespace mlir;

namespace fsdpc {

Spaces::Spaces(ModuleOp module) {
  for (auto segment : module.getOps<fsdp::SegmentOp>()) {
    segments[FlatSymbolRefAttr::get(segment)] = segment;
    for (const Attribute parameter : segment.getParameters())
      segments[parameter] = segment;
  }
  for (auto state : module.getOps<fsdp::StateOp>()) {
    const fsdp::SegmentOp segment = segments.lookup(state.getParameterAttr());
    segments[FlatSymbolRefAttr::get(state)] = segment;
  }
}

fsdp::Space Spaces::of(Value tensor) const {
  if (auto spill = findSpill(tensor))
    return spill.getSpace();
  const std::optional<fsdp::Stored> stored = findStored(tensor);
  fsdp::SegmentOp segment = stored ? segmentOf(*stored) : nullptr;
  return segment ? segment.getSpaceOf(stored->slot) : fsdp::Space::Device;
}

fsdp::ScratchOp findSpill(Value tensor) {
  auto scratch = getStorage(tensor).getDefiningOp<fsdp::ScratchOp>();
  return scratch && scratch.getSpace() != fsdp::Space::Device ? scratch : nullptr;
}

llvm::Expected<OffloadTargets> OffloadTargets::parse(ArrayRef<std::string> values) {
  OffloadTargets targets;
  if (llvm::is_contained(values, "host"))
    targets.spaces.push_back(fsdp::Space::Host);
  for (const std::string &value : values) {
    if (value.empty())
      return llvm::createStringError("a place to offload to must be 'host' or a folder, but one is empty");
    if (value == "host")
      continue;
    if (!targets.folder.empty())
      return llvm::createStringError("there can be one folder to offload to, not '" + targets.folder + "' and '" +
                                     value + "'");
    targets.folder = value;
    targets.spaces.push_back(fsdp::Space::Disk);
  }
  return targets;
}

} // namespace fsdpc
