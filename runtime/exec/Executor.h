#pragma once

#include "runtime/device/HostPages.h"
#include "runtime/exec/Batch.h"
#include "runtime/exec/Dealing.h"
#include "runtime/exec/EarlyUpdate.h"
#include "runtime/exec/Exchange.h"
#include "runtime/exec/Profile.h"
#include "runtime/exec/Replays.h"
#include "runtime/exec/Shuffles.h"

#include <map>

namespace fsdpc {

class CallSite;

/// Takes a whole tensor, whose bytes last only for the call.
using TensorSink = std::function<void(const TensorInfo &, std::span<const std::byte>)>;
/// The host memory for the whole of the declared state of this number, or null if this rank does not want it.
using StatePlaces = std::function<std::byte *(size_t)>;

/// A step's numbers, by name.
using Reports = std::map<std::string, double>;

/// Which of a program's modes and functions make up one step.
struct StepPlan {
  int64_t microBatches = 1;
  bool isEarly = false;
  bool isGuarded = false;

  fsdpc_mode modeOf(int64_t microBatch) const;
  /// The name of the function that ends the step.
  std::string_view update() const;
};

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
  /// Throws if the budget is too small for a step of so many micro-batches with this guard.
  void checkBudget(int64_t microBatches, const Guard &guard) const;
  /// Collective. Gives the gradient shards their memory, unless they have it.
  void provideGradients();
  /// Collective. Decides how the next step, of so many micro-batches, is applied.
  StepPlan planStep(int64_t microBatches, const Guard &guard);
  /// Whether the last early micro-batch failed on this rank after weights may have changed.
  bool isTorn() const { return early_.isTorn(); }
  /// `profile` is null when profiling is off.
  void setProfile(Profile *profile) { profile_ = profile; }
  /// Stands for all in which the work for these micro-batches may differ from step to step, apart
  /// from the contents of device memory and the optimizer's variant. It is 0 unless they have one shape,
  /// and the host need not look at their data.
  uint64_t patternOf(std::span<const BoundBatch> batches, const Guard &guard) const;

  /// Adds a micro-batch to this rank's counts. No other rank is involved.
  void runCount(const Memory &arena, const BoundBatch &batch);
  void clearCounts() { std::ignore = counts_.zero_(); }
  /// Collective. Makes the counts those of the global batch.
  void runSumCounts(const Memory &arena);

  /// Each of these takes part in all of its collectives before it throws. The first two only queue
  /// their work, and with `replays` may do so from a recording.
  ///
  /// Without a batch, the rank computes nothing and adds zeros to the gradients.
  void runMicroBatch(const Memory &arena, const BoundBatch *batch, fsdpc_mode mode, uint64_t seed, Replays *replays);
  void runUpdate(const Memory &arena, const StepPlan &plan, Replays *replays);
  /// The two halves of a split micro-batch, on the addresses of forward's results and of backward's arguments. Backward
  /// gets the `dims` of forward's batch, or null if there was none, and `adds` says whether it follows another. Its
  /// results, if it has any, follow its arguments.
  void runForward(const Memory &arena, const BoundBatch *batch, uint64_t seed, std::span<void *const> results);
  void runBackward(const Memory &arena, const std::vector<int64_t> *dims, bool adds, uint64_t seed,
                   std::span<void *const> arguments);
  void runGatherWeights(const Memory &arena, const TensorSink &sink);
  void runGatherOptimizerState(const Memory &arena, const StatePlaces &places);

  /// Those of the last function that ran, with the ones that it has computed.
  const std::vector<int64_t> &dims() const { return dims_; }

  /// The last update's numbers in device memory, as 0-d tensors. For a step, "skipped" is among them.
  std::map<std::string, at::Tensor> numbers() const;
  /// The same on the host, once the compute stream has been synchronised with that update's end.
  Reports reports() const;

  // What the functions of fsdpc/program_abi.h do. Operations.cpp defines them.
  void *readBatch(int64_t input) const { return inputs_[input]; }
  void *readBuffer(int64_t buffer) const { return buffers_[buffer].data_ptr(); }
  void *resident(int64_t segment, int64_t slot) const;
  void *readShard(int64_t segment, int64_t slot) const;
  std::span<std::byte> readPart(int64_t parameter, int64_t slot) const;
  void *arenaIn(Space space) const { return state_.offload().arenaIn(space).data(); }
  bool applies(int64_t application, int64_t rank) const;
  const int64_t *bindPart(const Split &split);
  void *readCounts() const { return counts_.data_ptr(); }
  void writeCounts(const double *counts);
  void allowUpdates(int64_t accumulator);
  void appliedSquares(double *squares);
  void writeBuffer(int64_t buffer, const void *value);
  void call(int64_t site, void *const *tensors);
  int rank() const { return state_.rank(); }
  ProcessGroup groupOver(int64_t axes) const { return state_.groupOver(axes); }
  int64_t allGather(fsdpc_stream stream, ProcessGroup group, std::span<const Move> bucket);
  int64_t reduceScatter(fsdpc_stream stream, ProcessGroup group, std::span<const Move> bucket, bool adds);
  int64_t reduceAndUpdate(fsdpc_stream stream, ProcessGroup group, std::span<const Move> bucket,
                          std::span<const int64_t> segments);
  int64_t allReduceInPlace(fsdpc_stream stream, ProcessGroup group, std::span<const Move> bucket);
  int64_t copy(fsdpc_stream stream, const char *label, std::span<const Move> bucket, bool adds);
  int64_t allReduce(fsdpc_stream stream, ProcessGroup group, Reduction reduction, std::span<const double> values,
                    double *results);
  int64_t exchange(fsdpc_stream stream, std::span<const std::byte> value, const Exchange &exchange);
  int64_t shuffle(fsdpc_stream stream, ProcessGroup group, const Shuffle &shuffle, bool idleSendsZeros);
  int64_t dispatch(fsdpc_stream stream, int64_t route, const int32_t *ends, const Dispatch &dispatch);
  int64_t stateGather(fsdpc_stream stream, std::span<const int64_t> entries, void *const *wholes);
  static constexpr int64_t kNumbersPerDealtTensor = 9;
  int64_t gather(fsdpc_stream stream, std::span<const int64_t> entries, void *const *tensors);
  int64_t scatter(fsdpc_stream stream, std::span<const int64_t> entries, void *const *tensors);
  void wait(int64_t ticket);
  void discard(std::span<std::byte> bytes);
  void zeroIfIdle(std::span<std::byte> bytes);
  void accumulate(int64_t accumulator, const double *sum, const double *count);
  void totals(double *out);
  void gradientSquares(std::span<const int64_t> segments, const double *scale, double *squares);
  void optimizerStep(std::span<const int64_t> segments, const double *scale, const double *skip, double *squares);
  void report(int64_t number, const double *value);
  void emit(int64_t parameter, int64_t slot, const void *value);

private:
  /// A table of sizes. Its version is that of no other table, present or past.
  struct Sizes {
    std::vector<int64_t> values;
    uint64_t version = 0;
  };

  void run(std::string_view function, const Memory &arena, fsdpc_mode mode = FSDPC_MODE_ONLY,
           Replays *replays = nullptr, uint64_t variant = 0);
  void queue(std::string_view function, const Memory &arena, fsdpc_mode mode);
  /// Modes in which a function queues the same work share this name, and so a recording.
  std::string recordingOf(std::string_view function, fsdpc_mode mode) const;
  void setDims(const std::vector<int64_t> &dims);
  /// For a function that has no batch to run on. The ranks of a pool must still shuffle tensors of the same sizes.
  void idle();
  /// Runs a call that computes dimensions, and brings the table of sizes up to date.
  void bindDims(CallSite &callee, void *const *tensors);
  /// Before the first micro-batch of a step.
  void startSums();
  void stage(const BoundBatch &batch);
  /// Keeps what `work` throws, so that the next function only takes part in its collectives, and then throws it.
  void setUp(const std::function<void()> &work);
  /// Runs `work` unless this rank is idle or has failed, and keeps what it throws.
  template <typename Work> void compute(Work work) noexcept;
  /// The same, but it queues `work` on the compute stream.
  template <typename Work> void launch(Work work) noexcept;
  /// Runs `work` in any case. What it throws outranks an error in compute.
  template <typename Work> void communicate(Work work) noexcept;
  /// Has `issue` queue a collective or a copy behind the compute so far, and returns its ticket.
  template <typename Issue> int64_t start(fsdpc_stream kind, const char *name, Issue issue) noexcept;
  /// A lone rank on the host has nothing to wait for, and a stream's thread would take a core from its team. So that
  /// team does the work, once `stream` has caught up.
  bool reducesInline(fsdpc_stream stream);
  template <typename Work> void timed(fsdpc_stream kind, std::string_view name, std::string_view origin, Work work);
  ProcessGroup everyone() const { return {0, 1, communicator_.size()}; }
  /// Those entries of a gather or a scatter that apply.
  std::vector<DealtTensor> dealtTensors(std::span<const int64_t> entries, void *const *tensors) const;
  /// Issues a broadcast, unless it has no pieces.
  int64_t broadcast(fsdpc_stream stream, const char *name, ProcessGroup group,
                    const std::function<std::vector<Piece>()> &pieces);
  /// On the host, the parts of declared state go straight to the caller's memory, not through the arena.
  bool gathersToCaller(size_t state) const;

  std::shared_ptr<const Program> program_;
  State &state_;
  Device &device_;
  Communicator &communicator_;
  Counters &counters_;
  std::vector<CallSite> sites_;
  std::vector<at::Tensor> buffers_;
  LoadedCode generated_;
  Optimizer optimizer_;
  EarlyUpdate early_;
  /// The arrangement of the state in which the gradient shards have been provided, or 0.
  uint64_t gradientsProvidedIn_ = 0;
  /// Whether a call waits for the device or may do so, or the host has work among the device's. No recording can hold
  /// that.
  bool involvesHost_;
  Profile *profile_ = nullptr;
  at::Tensor totals_;
  at::Tensor counts_;
  at::Tensor reports_;
  HostPages hostReports_;
  /// Memory for the largest batch. The host needs none, nor does a module call, whose inputs are on the device.
  std::vector<at::Tensor> stagedInputs_;

  std::vector<int64_t> dims_;
  Sizes batchSizes_;
  /// By a part's first element and its count. They are for updates, which do not depend on the batch.
  std::map<std::pair<int64_t, int64_t>, Sizes> partSizes_;
  uint64_t lastSizesVersion_ = 0;

  // Of the function that is running.
  std::vector<void *> inputs_;
  std::span<void *const> tensors_;
  const Sizes *sizes_ = nullptr;
  bool isIdle_ = false;
  const TensorSink *sink_ = nullptr;
  const StatePlaces *places_ = nullptr;
  /// With each collective's name.
  std::vector<std::pair<Event, const char *>> tickets_;
  /// The host's copy of each route's `ends`.
  std::map<int64_t, std::vector<int32_t>> routes_;
  std::exception_ptr failure_;
};

} // namespace fsdpc
