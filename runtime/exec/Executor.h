#pragma once

#include "runtime/device/HostPages.h"
#include "runtime/exec/Batch.h"
#include "runtime/exec/EarlyUpdate.h"
#include "runtime/exec/Profile.h"
#include "runtime/exec/Replays.h"
#include "runtime/exec/Tables.h"

#include <map>

namespace fsdpc {

class CallSite;

/// Takes a whole tensor, whose bytes last only for the call.
using TensorSink = std::function<void(const TensorInfo &, std::span<const std::byte>)>;
/// The host memory into which a parameter's whole optimizer state goes, or null if this rank does not want it.
using StatePlaces = std::function<std::byte *(const TensorInfo &, Store)>;

/// A step's numbers, by name.
using Reports = std::map<std::string, double>;

/// Runs one program's functions, and does what their code asks for through the C interface.
class Executor {
public:
  Executor(std::shared_ptr<const Program> program, State &state, Communicator &communicator, Counters &counters);
  Executor(const Executor &) = delete;
  Executor &operator=(const Executor &) = delete;
  ~Executor();

  const Program &program() const { return *program_; }
  const Manifest &manifest() const { return program_->manifest(); }

  Optimizer &optimizer() { return optimizer_; }
  /// Throws if the budget has no room for a step of so many micro-batches with this guard.
  void checkBudget(int64_t rounds, const Guard &guard) const;
  /// Collective. Decides how the next step, of so many micro-batches, is applied.
  void planStep(int64_t rounds);
  bool updatesEarly() const { return updatesEarly_; }
  /// Whether the last micro-batch failed on this rank after weights may have changed.
  bool isTorn() const { return updatesEarly_ && early_.isTorn(); }
  /// `profile` is null when profiling is off.
  void setProfile(Profile *profile) { profile_ = profile; }
  /// Stands for all in which the work for these micro-batches may differ from step to step, apart
  /// from the contents of device memory. It is 0 unless they have one shape.
  uint64_t patternOf(std::span<const BoundBatch> batches) const;

  /// Adds a micro-batch to this rank's counts. No other rank is involved.
  void runCount(const Memory &arena, const BoundBatch &batch);
  void clearCounts() { std::ignore = counts_.zero_(); }
  /// Collective. Makes the counts those of the global batch.
  void runSumCounts(const Memory &arena);

  /// Each of these takes part in all of its collectives before it throws. The first two only queue
  /// their work, and with `replays` may do so from a recording.
  ///
  /// Without a batch, the rank computes nothing and adds zeros to the gradients.
  void runMicroBatch(const Memory &arena, const BoundBatch *batch, bool isFirst, bool isLast, uint64_t seed,
                     Replays *replays);
  void runUpdate(const Memory &arena, Replays *replays);
  void runGatherWeights(const Memory &arena, const TensorSink &sink);
  void runGatherOptimizerState(const Memory &arena, const StatePlaces &places);

  /// The last update's numbers in device memory, as 0-d tensors. For a step, "skipped" is among them.
  std::map<std::string, at::Tensor> numbers() const;
  /// The same on the host, once the compute stream has been synchronised with that update's end.
  Reports reports() const;

  // What the functions of fsdpc/program_abi.h do. Operations.cpp defines them.
  void *readBatch(int64_t input) const { return inputs_[input]; }
  void *readBuffer(int64_t buffer) const { return buffers_[buffer].data_ptr(); }
  void *resident(int64_t segment, int64_t elementBytes) const;
  void *readState(int64_t parameter, Store store) const { return state_.owned(store, parameter).bytes.data(); }
  void *table(int64_t number) const { return tables_.place(number); }
  void *readCounts() const { return counts_.data_ptr(); }
  void writeCounts(const double *counts);
  void allowUpdates(int64_t tally);
  void writeBuffer(int64_t buffer, const void *value);
  void call(int64_t site, void *const *tensors);
  int64_t allGather(fsdpc_stream stream, std::span<const int64_t> entries, void *const *wholes);
  int64_t reduceScatter(fsdpc_stream stream, bool acrossReplicas, std::span<const int64_t> segments,
                        void *const *wholes);
  int64_t allGatherOnce(fsdpc_stream stream, std::span<const int64_t> entries, void *const *wholes);
  int64_t reduceScatterOnce(fsdpc_stream stream, bool acrossReplicas, std::span<const int64_t> segments,
                            void *const *wholes);
  int64_t allReduce(fsdpc_stream stream, bool inReplica, std::span<const double> values, double *sums);
  int64_t allGatherResident(fsdpc_stream stream, std::span<const int64_t> segments);
  int64_t stateGather(fsdpc_stream stream, std::span<const int64_t> entries, void *const *wholes);
  int64_t orthogonalStep(fsdpc_stream stream, std::span<const int64_t> entries, std::byte *room);
  void wait(int64_t ticket);
  void reshard(std::span<std::byte> whole);
  void tally(int64_t number, const double *sum, const double *count);
  void totals(double *out);
  void gradientSquares(std::span<const int64_t> segments, const double *divisor, double *squares);
  void optimizerStep(std::span<const int64_t> segments, const double *divisor, const double *guard, double *squares);
  void report(int64_t number, const double *value);
  void emit(int64_t parameter, Store store, const void *value);

private:
  /// What the guarded update reports for the runtime alone: the sum of all ranks' losses.
  static constexpr const char *kLossSum = "guard/loss";

  void run(std::string_view function, const Memory &arena, Replays *replays = nullptr);
  void queue(std::string_view function, const Memory &arena);
  void stage(const BoundBatch &batch);
  /// Runs `work` unless this rank is idle or has failed, and keeps what it throws.
  template <typename Work> void compute(Work work) noexcept;
  /// The same, but it queues `work` on the compute stream.
  template <typename Work> void launch(Work work) noexcept;
  /// Runs `work` in any case. What it throws outranks an error in compute.
  template <typename Work> void communicate(Work work) noexcept;
  /// Has `issue` queue a collective behind the compute so far, and returns its ticket.
  template <typename Issue> int64_t start(fsdpc_stream kind, const char *name, Issue issue) noexcept;
  template <typename Work> void timed(fsdpc_stream kind, std::string_view name, std::string_view origin, Work work);
  /// `wholes` may be null.
  std::vector<Transfer> transfersOf(Store store, std::span<const int64_t> segments, void *const *wholes) const;
  at::Tensor gradientsAt(const void *whole, int64_t segment) const;
  /// An idle rank has written no gradients.
  void zeroIfIdle(std::span<const int64_t> segments, void *const *wholes);
  /// `adds` says whether the shards hold the gradients of earlier micro-batches.
  int64_t reduce(fsdpc_stream stream, bool acrossReplicas, std::span<const int64_t> segments, void *const *wholes,
                 bool adds);
  Team everyone() const { return {0, 1, communicator_.size()}; }
  /// Where the report of this name lies in device memory; or null.
  const double *reported(const std::string &name) const;
  bool isShown(size_t number) const;
  /// On the host, gathered state goes straight to the caller's memory, not through the arena.
  bool gathersToCaller() const { return device_.isHost() && state_.mesh().shards > 1; }
  std::byte *placeOf(int64_t parameter, Store store) const;

  std::shared_ptr<const Program> program_;
  State &state_;
  Device &device_;
  Communicator &communicator_;
  Counters &counters_;
  std::vector<CallSite> sites_;
  std::vector<at::Tensor> buffers_;
  Optimizer optimizer_;
  EarlyUpdate early_;
  bool updatesEarly_ = false;
  bool hasGradients_ = false;
  Tables tables_;
  Profile *profile_ = nullptr;
  at::Tensor totals_;
  at::Tensor counts_;
  /// The program's reports, and then whether the step was skipped.
  std::vector<std::string> reportNames_;
  at::Tensor reports_;
  HostPages hostReports_;
  /// Unless the device is the host: room for the largest batch.
  std::vector<at::Tensor> stagedInputs_;

  std::vector<int64_t> dims_;
  std::vector<int64_t> sizes_;
  uint64_t sizesVersion_ = 0;

  // Of the function that is running.
  std::vector<void *> inputs_;
  bool isIdle_ = false;
  bool accumulates_ = false;
  bool isLast_ = true;
  const TensorSink *sink_ = nullptr;
  const StatePlaces *places_ = nullptr;
  /// With each collective's name.
  std::vector<std::pair<Event, const char *>> tickets_;
  std::exception_ptr failure_;
};

} // namespace fsdpc
