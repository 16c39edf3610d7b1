#pragma once

#include "runtime/state/State.h"

namespace fsdpc {

/// One program's update of this rank's shards, with the meanings of torch.optim.
///
/// What it queues depends on a step's settings only through a table in device memory and through
/// `fingerprint`, so a recorded update serves later steps.
class Optimizer {
public:
  Optimizer(const Manifest &manifest, State &state);

  /// Takes the next step's settings, which must be for the program's groups, and gives the trained
  /// parameters the optimizer state that those need.
  void prepare(const StepSettings &settings);
  /// A step that updates early needs none.
  void provideGradients();
  std::vector<UpdateRange> rangesIn(std::span<const int64_t> segments) const;
  const Guard &guard() const { return settings_.guard; }
  uint64_t fingerprint() const;
  /// Queues the copy of this step's table. The records must be up to date.
  void uploadTable();

  // What the functions of these names in fsdpc/program_abi.h do. They queue work on the compute stream.
  void gradientSquares(std::span<const int64_t> segments, const double *count, double *squares);
  void step(std::span<const int64_t> segments, const double *count, const double *wholeSquares, const double *loss,
            double *squares);

  /// The parts of `fsdpc_orthogonal_step`, in order. The gather is within the replica, and the
  /// results come back from any rank.
  std::vector<Piece> directionsToGather(std::span<const int64_t> entries, std::byte *room) const;
  void orthogonalizeOwn(std::span<const int64_t> entries, std::byte *room);
  std::vector<Piece> directionsToTakeBack(std::span<const int64_t> entries, std::byte *room) const;
  void applyDirections(std::span<const int64_t> entries, const double *loss);

  /// By parameter: the records after this step, should it not be skipped.
  std::map<size_t, OptimizerRecord> nextRecords() const;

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
  UpdateStep stepOf(size_t parameter) const;
  /// `half` is 1 for the second half of Muon's update.
  UpdateRange rangeOf(size_t parameter, size_t half = 0) const;

  const Manifest &manifest_;
  State &state_;
  Device &device_;
  StepSettings settings_;
  /// Two `UpdateStep`s for each parameter.
  at::Tensor table_;
  /// A copy of what guarded the step, for Muon's second half.
  at::Tensor wholeSquares_;
};

/// The least that a rank holds while it trains with a program: shards, optimizer state, the arena and perhaps
/// gradients.
int64_t plannedBytes(const Manifest &manifest);

} // namespace fsdpc
