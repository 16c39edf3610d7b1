#pragma once

#include "runtime/exec/Optimizer.h"

namespace fsdpc {

/// The update of a step of one micro-batch, applied to each bucket as it is reduced.
///
/// A rank that fails before `begin` has all ranks skip it. A failure after that tears the step.
class EarlyUpdate {
public:
  EarlyUpdate(State &state, Communicator &communicator, const Optimizer &optimizer);

  /// These two enclose a micro-batch in the mode `early`, outside any recording.
  void arm();
  void disarm() { isArmed_ = false; }
  /// For work on the compute stream. It does nothing unless the update is armed.
  void noteFailure();
  bool isTorn() const { return isTorn_; }

  // These queue work. `count` is this rank's, in device memory.
  void enter();
  void begin(const at::Tensor &count);
  void reduceAndApply(Stream &stream, ProcessGroup group, std::span<const int64_t> segments,
                      std::vector<Transfer> bucket);
  /// Writes the sum of the squares of this rank's gradients.
  void finish(double *squares);

private:
  /// In the state's words: this rank's count and whether it has failed, their sums over the ranks, and the
  /// gradients' scale.
  at::Tensor word(int64_t number) const;

  State &state_;
  Device &device_;
  Communicator &communicator_;
  const Optimizer &optimizer_;
  /// For each segment.
  at::Tensor squares_;
  bool isArmed_ = false;
  bool hasBegun_ = false;
  bool isTorn_ = false;
};

} // namespace fsdpc
