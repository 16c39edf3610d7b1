#pragma once

#include "dialects/fsdp/Fsdp.h"

#include "llvm/Support/Error.h"

namespace fsdpc {

/// Finds the memory space in which a tensor lies.
class Spaces {
public:
  explicit Spaces(mlir::ModuleOp module);

  /// The segment that a stored tensor is part of, or whose parameter it is the state of.
  fsdp::SegmentOp segmentOf(const fsdp::Stored &stored) const { return segments.lookup(stored.tensor); }
  fsdp::Space of(mlir::Value tensor) const;
  bool isOffloaded(mlir::Value tensor) const { return of(tensor) != fsdp::Space::Device; }
  /// Whether a step's first micro-batch does nothing with the buffer but copy it to its gradient shard on the device.
  bool mayLieInShard(fsdp::GradientBufferOp buffer) const;

private:
  /// By the name of a segment, a parameter or a state.
  llvm::DenseMap<mlir::Attribute, fsdp::SegmentOp> segments;
};

/// The scratch buffer off the device that a tensor lies in, or null.
fsdp::ScratchOp findSpill(mlir::Value tensor);

/// The spaces that the values of `--offload-to` name, from the faster on, and the folder among them.
struct OffloadTargets {
  static llvm::Expected<OffloadTargets> parse(llvm::ArrayRef<std::string> values);

  llvm::SmallVector<fsdp::Space, 2> spaces;
  std::string folder;
};

} // namespace fsdpc
