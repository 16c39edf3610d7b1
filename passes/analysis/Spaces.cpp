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

bool Spaces::mayLieInShard(fsdp::GradientBufferOp buffer) const {
  const auto onlyCopies = [&](Operation *user) {
    auto transfer = dyn_cast<fsdp::Transfer>(user);
    if (!transfer)
      return isa<fsdp::ParameterViewOp>(user);
    if (!bitEnumContainsAny(transfer.getModes(), fsdp::kStartingModes))
      return true;
    const auto sources = transfer.getSources();
    const auto source = llvm::find(sources, buffer.getResult());
    if (!isa<fsdp::ReduceScatterOp>(user) || source == sources.end())
      return false;
    const Value target = transfer.getTargets()[source - sources.begin()];
    return findStored(target) == fsdp::Stored{fsdp::Slot::Gradient, buffer.getSegmentAttr()} &&
           target.getType() == buffer.getType() && !isOffloaded(target);
  };
  return !buffer.getKept() && llvm::all_of(buffer->getUsers(), onlyCopies);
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
