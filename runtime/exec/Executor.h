#pragma once

#include "runtime/exec/Batch.h"
#include "runtime/exec/State.h"

#include <map>

namespace fsdpc {

class CallSite;

/// Takes a whole tensor, whose bytes last only for the call.
using TensorSink = std::function<void(const TensorInfo &, std::span<const std::byte>)>;

/// Runs one program's functions, and does what their code asks for through the C interface.
class Executor {
public:
  Executor(std::shared_ptr<const Program> program, State &state, Device &device, Communicator &communicator);
  Executor(const Executor &) = delete;
  Executor &operator=(const Executor &) = delete;
  ~Executor();

  const Manifest &manifest() const { return program_->manifest(); }

  /// Each of these takes part in all of its collectives before it throws.
  ///
  /// Without a batch, the rank computes nothing and adds zeros to the gradients.
  void runMicroBatch(const Memory &arena, const BoundBatch *batch, bool isFirst, uint64_t seed);
  std::map<std::string, double> runUpdate(const Memory &arena, std::span<const GroupSettings> groups);
  void runGatherWeights(const Memory &arena, const TensorSink &sink);

  // What the functions of fsdpc/program_abi.h do.
  void *readBatch(int64_t input) const { return batch_ != nullptr ? batch_->inputs[input] : nullptr; }
  void *readBuffer(int64_t buffer) const { return buffers_[buffer].data_ptr(); }
  void writeBuffer(int64_t buffer, const void *value);
  void call(int64_t site, void *const *tensors);
  int64_t allGather(fsdpc_stream stream, std::span<const int64_t> segments, void *const *wholes);
  int64_t reduceScatter(fsdpc_stream stream, std::span<const int64_t> segments, void *const *wholes);
  int64_t allReduce(fsdpc_stream stream, std::span<const double> values, double *sums);
  void wait(int64_t ticket);
  void tally(int64_t number, const double *sum, const double *count);
  void totals(double *out);
  void optimizerStep(std::span<const int64_t> segments, const double *divisor, double *squares);
  void report(int64_t number, const double *value);
  void emit(int64_t parameter, const void *value);

private:
  void run(std::string_view function, const Memory &arena);
  /// Runs `work` unless this rank is idle or has failed, and keeps what it throws.
  template <typename Work> void compute(Work work) noexcept;
  /// Runs `work` in any case. What it throws outranks an error in compute.
  template <typename Work> void communicate(Work work) noexcept;
  /// Has `issue` queue a collective behind the compute so far, and returns its ticket.
  template <typename Issue> int64_t start(fsdpc_stream kind, Issue issue) noexcept;
  std::vector<Transfer> transfersOf(Store store, std::span<const int64_t> segments, void *const *wholes) const;
  at::Tensor wrap(const void *data, at::IntArrayRef shape, Dtype dtype) const;

  std::shared_ptr<const Program> program_;
  State &state_;
  Device &device_;
  Communicator &communicator_;
  std::vector<CallSite> sites_;
  std::vector<at::Tensor> buffers_;
  at::Tensor totals_;
  at::Tensor reports_;

  std::vector<int64_t> dims_;
  std::vector<int64_t> sizes_;
  uint64_t sizesVersion_ = 0;

  // Of the function that is running.
  const BoundBatch *batch_ = nullptr;
  bool isIdle_ = false;
  bool accumulates_ = false;
  uint64_t seed_ = 0;
  std::span<const GroupSettings> groups_;
  const TensorSink *sink_ = nullptr;
  std::vector<Event> tickets_;
  std::exception_ptr failure_;
};

} // namespace fsdpc
