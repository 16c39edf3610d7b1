#pragma once

#include "runtime/comm/Agreement.h"
#include "runtime/exec/Executor.h"

namespace fsdpc {

/// One rank's training: its state, its programs, and the protocol that keeps the ranks in step.
/// Training executables and Python's `Trainer` both drive this class.
class Trainer {
public:
  Trainer(std::unique_ptr<Communicator> communicator, std::unique_ptr<Device> device, uint64_t seed);

  Communicator &communicator() { return *communicator_; }
  /// These need a program.
  State &state();
  const Manifest &manifest();

  /// Makes `program` the one that trains from now on or, if it is for that, evaluates. The first one
  /// lays out the state. No other rank is involved.
  void use(const std::shared_ptr<const Program> &program);

  /// Runs this rank's micro-batches, which may be none, and one update. Returns the program's
  /// reports, and "skipped".
  ///
  /// `refusal` is the caller's reason, if it has one, to fail this step on all ranks. After an
  /// `AgreedError` or a skipped step, no weight or buffer has changed, and the trainer still works.
  Reports step(std::span<const Batch> batches, const StepSettings &settings, const std::string &refusal = "");
  /// The same without an update. It asks for one of its `count` batches at a time.
  Reports evaluate(int64_t count, const std::function<Batch(int64_t)> &batchAt, const std::string &refusal = "");

  /// Hands `sink` every whole parameter, holding only a few buckets at a time, and then rank 0's
  /// copy of each buffer that is part of the state dict.
  void gatherWeights(const TensorSink &sink);
  /// Fills `places` with the whole optimizer state of each parameter that has some.
  void gatherOptimizerState(const StatePlaces &places);

  const Counters &counters() const { return counters_; }

  /// Runs `prepare`, which must issue no collective, then agrees with the other ranks on the intent,
  /// the program and the step. Returns the largest count.
  int64_t agreeOn(Intent intent, const std::function<void()> &prepare) {
    return agreeOn(executor_, std::move(intent), prepare);
  }

private:
  class BufferBackup;

  Executor &executor();
  int64_t agreeOn(const Executor *executor, Intent intent, const std::function<void()> &prepare);
  /// Collective. Call it only once all ranks are known to run the same program.
  void prepareMemory(const Executor &executor);
  /// Collective. Runs `rounds` micro-batches, of which this rank has the first `count`. If any rank
  /// fails, all put their buffers back and throw.
  void runMicroBatches(Executor &executor, int64_t rounds, int64_t count,
                       const std::function<BoundBatch(int64_t)> &batchAt, const BufferBackup &backup);

  std::unique_ptr<Communicator> communicator_;
  std::unique_ptr<Device> device_;
  uint64_t firstSeed_;
  Counters counters_;
  std::unique_ptr<State> state_;
  /// By the program's hash.
  std::map<std::string, std::unique_ptr<Executor>> executors_;
  Executor *executor_ = nullptr;
  Executor *evaluator_ = nullptr;
  std::unique_ptr<Memory> arena_;
  bool isStateRegistered_ = false;
};

} // namespace fsdpc
