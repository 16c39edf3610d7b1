#pragma once

#include "runtime/comm/Agreement.h"
#include "runtime/comm/Backend.h"
#include "runtime/exec/EagerCollectives.h"
#include "runtime/exec/ModuleCalls.h"
#include "runtime/exec/RankPool.h"
#include "runtime/exec/SplitStep.h"
#include "runtime/support/Error.h"

namespace fsdpc {

class BufferBackup;

/// One rank's training: its state, its programs, and the protocol that keeps the ranks in step.
/// Training executables and Python's `Trainer` both drive this class, from inside `Device::serve`.
class Trainer {
public:
  Trainer(Backend backend, uint64_t seed);
  Trainer(const Trainer &) = delete;
  Trainer &operator=(const Trainer &) = delete;
  ~Trainer();

  Device &device() { return *device_; }
  Communicator &communicator() { return *communicator_; }
  /// These need a program.
  State &state();
  const Manifest &manifest();

  /// Replaces the folder that the programs were compiled to offload to. It must come before the first program.
  void offloadTo(std::filesystem::path folder) { offloadFolder_ = std::move(folder); }
  /// Makes `program` the one that trains from now on or, if it is for that, evaluates. The first one
  /// lays out the state. No other rank is involved.
  void use(const std::shared_ptr<const Program> &program);

  /// Queues this rank's micro-batches, which may be none, and one update.
  ///
  /// `refusal` is the caller's reason, if it has one, to fail this step on all ranks. After an
  /// `AgreedError` or a skipped step, no weight, state or buffer has changed, and the trainer still works.
  void step(std::span<const Batch> batches, const StepSettings &settings, const std::string &refusal = "");
  /// The same without an update. It asks for one of its `count` batches at a time.
  void evaluate(int64_t count, const std::function<Batch(int64_t)> &batchAt, const std::string &refusal = "");

  /// For a program that was compiled with a separate forward and backward, which takes no `step`.
  SplitStep &split() { return split_; }
  /// For a script that owns its loop: the compiled calls of its modules, and the collectives of those that it runs
  /// itself.
  ModuleCalls &calls() { return calls_; }
  EagerCollectives &eager() { return eager_; }

  /// The numbers of the last step or evaluation, in device memory.
  std::map<std::string, at::Tensor> numbers() const;
  /// Waits for the last step or evaluation, and returns its numbers. Only then does the host's
  /// state count a step that might have been skipped.
  const Reports &settle();
  /// The same for the last step or, if a device that is not the host has been given the next, the one before.
  const Reports &reportsOf(int64_t step);
  /// Of steps that have been settled: that a loss or a gradient was not finite.
  std::vector<std::string> takeWarnings() { return std::exchange(warnings_, {}); }

  /// Hands `sink` every whole parameter as it is stored, holding only a few buckets at a time, and then rank 0's
  /// copy of each buffer that is part of the state dict.
  void gatherWeights(const TensorSink &sink);
  /// Fills `places` with the whole of all device state that is present.
  void gatherOptimizerState(const StatePlaces &places);
  /// Collective, once the ranks have agreed on the program and on `present`. Exactly this declared state is present
  /// afterwards, that of the host with these values. If a rank lacks the memory, nothing changes.
  void replaceOptimizerState(const std::map<size_t, double> &present);

  /// Times the steps from now on. They are not replayed, and each waits for the device.
  void startProfile() { profile_ = std::make_unique<Profile>(*device_); }
  /// Null if none was started.
  std::unique_ptr<Profile> endProfile() { return std::move(profile_); }

  /// Whether the host may hold a second copy of the state. A budget may leave no room for one, and offloading never
  /// does.
  bool hasRoomToCopyState();

  const Counters &counters() const { return counters_; }

  /// Runs `prepare`, which must issue no collective, then agrees with the other ranks on the intent,
  /// the program and the step.
  void agreeOn(Intent intent, const std::function<void()> &prepare) {
    agreeOn(executor_, std::move(intent), [&](Intent & /*intent*/) { prepare(); });
  }

private:
  friend EagerCollectives;
  friend ModuleCalls;
  friend SplitStep;

  /// The first program lays out the state. No other rank is involved.
  Executor &load(const std::shared_ptr<const Program> &program);
  /// Collective, the first time.
  void registerState();
  /// Collective. Puts zeroed memory that collectives can send in the place of `memory`, which may be null.
  void reallocate(std::unique_ptr<Memory> &memory, int64_t bytes, const std::string &purpose);
  Executor &executor();
  Agreed agreeOn(const Executor *executor, Intent intent, const std::function<void(Intent &)> &prepare);
  void checkFits(const Manifest &manifest) const;
  /// That of the program that trains, which knows all the state.
  const std::optional<Budget> &budgetOf(const Executor &executor) const;
  /// The arena only grows, unless there is a budget.
  int64_t arenaBytesFor(const Executor &executor) const;
  /// Collective. Call it only once all ranks are known to run the same program.
  void prepareMemory(Executor &executor);
  /// Collective. Moves the state to the places of the program that trains.
  void arrangeState();
  void drainStreams();
  RankPool pool() { return {*state_, *communicator_}; }
  /// That of this rank's micro-batch of this number, in the present step.
  uint64_t seedOf(int64_t microBatch) const;
  /// Collective. Renews stale rounded weights, and sums what the loss counts over this rank's `count` micro-batches and
  /// those of the other ranks.
  void prepareForward(Executor &executor, int64_t count, const std::function<BoundBatch(int64_t)> &batchAt);
  /// Collective. Runs the plan's micro-batches, of which this rank brings `count`. If any rank
  /// fails, all put their buffers back and throw.
  void runMicroBatches(Executor &executor, const StepPlan &plan, const RankPool::Turns &turns, int64_t count,
                       const std::function<BoundBatch(int64_t)> &batchAt, const BufferBackup &backup, Replays *replays);
  void runUpdate(Executor &executor, const StepPlan &plan, Replays *replays);
  /// Collective. Runs the update that the optimizer has prepared, and counts the step.
  void endStep(Executor &executor, const StepPlan &plan, bool maySkip, Replays *replays);
  /// Ends the job, because a step has failed after weights may have changed.
  [[noreturn]] void tear(const std::string &how, const AgreedError &reason);
  /// Collective. Gathers state that only an earlier program declared, through the host.
  void gatherUndeclared(size_t state, const StatePlaces &places);

  std::unique_ptr<Device> device_;
  std::shared_ptr<Communicator> communicator_;
  uint64_t firstSeed_;
  std::filesystem::path offloadFolder_;
  Counters counters_;
  std::unique_ptr<State> state_;
  /// By the program's hash.
  std::map<std::string, std::unique_ptr<Executor>> executors_;
  Executor *executor_ = nullptr;
  Executor *evaluator_ = nullptr;
  std::unique_ptr<Memory> arena_;
  int64_t arenaBytes_ = 0;
  /// Where the micro-batch of the pool's present turn lies, unless a rank is a pool by itself.
  std::unique_ptr<Memory> pooled_;
  bool isStateRegistered_ = false;
  std::optional<Replays> replays_;
  std::unique_ptr<Profile> profile_;
  SplitStep split_{*this};
  ModuleCalls calls_{*this};
  EagerCollectives eager_{*this};
  /// Why the weights are no longer those of any step; or "".
  std::string torn_;

  /// An update that the device may still be working on.
  struct Pending {
    Event end;
    int64_t step;
    /// Of a step that may have been skipped.
    std::optional<StepChanges> changes;
  };
  std::optional<Pending> pending_;
  const Executor *lastToReport_ = nullptr;
  Reports reports_;
  std::vector<std::string> warnings_;
};

} // namespace fsdpc
