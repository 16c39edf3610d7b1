#pragma once

#include "runtime/exec/State.h"

namespace fsdpc {

/// One step's update of this rank's shards, with the meanings of torch.optim.
class Optimizer {
public:
  /// Throws unless the settings are for the program's groups.
  Optimizer(const Manifest &manifest, const StepSettings &settings, State &state, Device &device);

  const Guard &guard() const { return settings_.guard; }

  /// Gives the trained parameters the memory that this step needs.
  void prepare();

  /// Has the step change nothing, whatever its gradient.
  void skip() { isSkipped_ = true; }

  // What the functions of these names in fsdpc/program_abi.h do.
  void gradientSquares(std::span<const int64_t> segments, const double *count, double *squares);
  void step(std::span<const int64_t> segments, const double *count, const double *wholeSquares, double *squares);

  /// The parts of `fsdpc_orthogonal_step`, in order. The gather is within the replica, and the
  /// results come back from any rank.
  std::vector<Piece> directionsToGather(std::span<const int64_t> entries, std::byte *room) const;
  void orthogonalizeOwn(std::span<const int64_t> entries, std::byte *room);
  std::vector<Piece> directionsToTakeBack(std::span<const int64_t> entries, std::byte *room) const;
  void applyDirections(std::span<const int64_t> entries);

  /// Notes that the parameters have been updated. Call it unless the step was skipped.
  void finish();

private:
  struct Assignment {
    size_t parameter;
    int rank;
    /// Where that rank holds the whole matrix.
    std::byte *whole;
  };
  std::vector<Assignment> assign(std::span<const int64_t> entries, std::byte *room) const;

  const GroupSettings &groupOf(size_t parameter) const;
  /// What the parameter keeps in this step: nothing, unless it is trained.
  std::set<Store> storesOf(size_t parameter) const;
  UpdateRange storageOf(size_t parameter) const;
  UpdateRange stepOf(size_t parameter) const;
  std::vector<UpdateRange> stepsIn(std::span<const int64_t> segments) const;

  const Manifest &manifest_;
  const StepSettings &settings_;
  State &state_;
  Device &device_;
  bool isSkipped_ = false;
  /// A copy of what guarded the step, for Muon's second half.
  at::Tensor wholeSquares_;
};

} // namespace fsdpc
