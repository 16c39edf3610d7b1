#pragma once

#include "runtime/comm/Agreement.h"
#include "runtime/exec/Executor.h"

namespace fsdpc {

class SplitStep;
class Trainer;

/// What a forward has left for its backward. It may be destroyed on any thread, and after its trainer.
struct Forward {
  /// The results that have a name, such as "loss/sum". They lie in `storage`.
  std::vector<BatchTensor> results = {};

  const SplitStep *owner = nullptr;
  Executor *executor = nullptr;
  /// The steps that were complete, and the forwards that had run since the last.
  int64_t step = 0;
  int64_t number = 0;
  uint64_t seed = 0;
  /// Those of the batch, and the computed ones. Empty if the rank had none.
  std::optional<std::vector<int64_t>> dims;
  /// Backward's arguments: the gradient of the loss, and then forward's results. All lie in `storage`.
  std::vector<void *> tensors = {};
  at::Tensor storage = {};
};

/// A step whose forwards, backwards and update the caller asks for one by one. Each of those is collective, and after
/// an `AgreedError` the trainer still works.
class SplitStep {
public:
  explicit SplitStep(Trainer &trainer) : trainer_(trainer) {}

  /// `batch` is null if this rank has none. A forward that fails puts the buffers back.
  std::unique_ptr<Forward> forward(const Batch *batch);
  /// Adds the gradients of `*gradient` times the loss's sum. `gradient` is on the host or the device, or null for 1.
  /// If an operator fails, the gradients so far are lost.
  void backward(const Forward *forward, const double *gradient);
  /// Divides the gradients by the counts of their forwards, applies them, and clears them.
  void update(const StepSettings &settings);

  /// These involve no other rank.
  Part gradientOf(size_t parameter) const;
  void clearGradients() { backwards_ = 0; }

private:
  void allocate(Forward &forward) const;
  void checkBackward(const Forward *forward) const;
  void checkUpdate() const;
  Fact backwardsSoFar() const;

  Trainer &trainer_;
  /// The step in which the last forward ran, and how many have run in it.
  int64_t step_ = 0;
  int64_t forwards_ = 0;
  /// How many backwards the gradient shards hold, the program of the first, and whether any had another.
  int64_t backwards_ = 0;
  Executor *source_ = nullptr;
  bool hasSeveralSources_ = false;
};

} // namespace fsdpc
