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

  /// Makes `program` the one that runs from now on. The first one lays out the state. No other rank is involved.
  void use(const std::shared_ptr<const Program> &program);

  /// Runs this rank's micro-batches, which may be none, and one update. Returns the program's reports.
  ///
  /// `refusal` is the caller's reason, if it has one, to fail this step on all ranks. After an
  /// `AgreedError` no weight has changed, and the trainer still works.
  std::map<std::string, double> step(std::span<const Batch> batches, std::span<const GroupSettings> groups,
                                     const std::string &refusal = "");

  /// Hands `sink` every whole parameter, holding only a few buckets at a time, and then rank 0's
  /// copy of each buffer that is part of the state dict.
  void gatherWeights(const TensorSink &sink);

private:
  Executor &executor();
  /// Prepares this rank, then agrees with the others. Returns the largest count.
  int64_t begin(Intent intent, const std::function<void()> &prepare);

  std::unique_ptr<Communicator> communicator_;
  std::unique_ptr<Device> device_;
  uint64_t seed_;
  std::unique_ptr<State> state_;
  /// By the program's hash.
  std::map<std::string, std::unique_ptr<Executor>> executors_;
  Executor *executor_ = nullptr;
  std::unique_ptr<Memory> arena_;
  bool isStateRegistered_ = false;
};

} // namespace fsdpc
