#pragma once

#include "runtime/device/Memory.h"
#include "runtime/device/Stream.h"
#include "runtime/device/Update.h"
#include "runtime/support/Hash.h"

#include <fsdpc/program_abi.h>

#include <c10/core/Device.h>
#include <c10/core/ScalarType.h>
#include <c10/util/ArrayRef.h>

#include <map>
#include <memory>
#include <string_view>

namespace at {
class Tensor;
}
namespace c10 {
struct IValue;
}

namespace fsdpc {

struct KernelCall {
  /// In the order of the operator's schema, with its defaults filled in.
  std::span<const c10::IValue> arguments;
  /// To be written; they lie in the planned arena.
  std::span<const at::Tensor> results;
  /// All that a random operator's numbers depend on, and the operator's own part of that.
  uint64_t seed = 0;
  uint64_t randomKey = 0;
};

/// A device's own implementation of an operator. It returns false to leave a call to ATen.
using Kernel = std::function<bool(const KernelCall &)>;

/// A program's generated kernels, as fsdpc/program_abi.h and fsdpc/update_abi.h describe them.
struct GeneratedCode {
  const void *code = nullptr;
  std::span<const std::string> names;
  std::string_view cpuArch;
};

/// A program's generated kernels on a device, by their names.
struct LoadedCode {
  std::map<std::string, Kernel> calls;
  std::map<std::string, UpdateKernel> updates;
};

/// Work on all streams, with its addresses and sizes, that can be queued again as a whole: a CUDA graph.
class Recording {
public:
  virtual ~Recording() = default;
  /// Random operators draw from the device's present seed.
  virtual void replay() = 0;
};

/// Where a rank computes. One thread queues the work of all streams.
class Device {
public:
  virtual ~Device() = default;

  virtual c10::Device torchDevice() const = 0;
  /// For the user, such as "NVIDIA H100".
  virtual std::string name() const = 0;
  virtual Stream &stream(fsdpc_stream kind) = 0;
  Stream &computeStream() { return stream(FSDPC_STREAM_COMPUTE); }

  /// Runs all that a caller asks of the runtime. Inside, ATen works on the compute stream, after what
  /// the caller has queued on its own; and the caller's later work comes after it.
  virtual void serve(const std::function<void()> &request) { request(); }
  /// Runs `program` with ATen's temporaries drawn from the device's pool.
  virtual void runProgram(const std::function<void()> &program) { program(); }

  // Memory.
  /// Where the device can: makes an operator fail whose temporaries would take the pool above this.
  virtual void limitWorkspace(int64_t /*bytes*/) {}
  virtual int64_t capacityBytes() const = 0;
  /// The most that this process has held.
  virtual int64_t peakBytes() const = 0;
  virtual std::unique_ptr<Memory> reserve(int64_t bytes) = 0;
  /// Committed whole.
  virtual std::unique_ptr<Memory> allocate(int64_t bytes);
  /// Bytes for the work that is about to be queued on `stream`, which must hold on to the tensor.
  virtual at::Tensor temporary(Stream &stream, int64_t bytes);
  /// A row-major tensor over the device's memory.
  at::Tensor wrap(const void *data, c10::IntArrayRef shape, c10::ScalarType dtype) const;
  at::Tensor wrap(std::span<const std::byte> bytes, c10::ScalarType dtype = c10::kByte) const;
  /// Marks memory whose contents nothing may rely on any more.
  virtual void poison(std::span<std::byte> /*memory*/) {}

  // Between the host and the device.
  /// Whether the host may use the device's memory directly, and finds the compute stream always finished.
  virtual bool isHost() const = 0;
  /// Whether a caller's tensor lies in memory that the host cannot read.
  virtual bool holds(const void * /*data*/) const { return false; }
  /// Queues a copy. The source may change at once, unless the device holds it.
  virtual void upload(Stream &stream, std::byte *target, std::span<const std::byte> source) = 0;
  /// Queues a copy, which the host may read after it has synchronised. Unless the target is pinned, this may wait.
  virtual void download(Stream &stream, std::byte *target, std::span<const std::byte> source) = 0;
  /// Queues a copy between the device's memory and pinned pages, or within either.
  virtual void copyBytes(Stream &stream, std::byte *target, std::span<const std::byte> source) = 0;
  /// Pins whole pages for as long as the result lives. It is null where copies need no pinning.
  virtual std::shared_ptr<void> pin(std::span<std::byte> /*pages*/) { return nullptr; }
  /// Has `fill` write host memory that becomes the contents of `target`.
  void write(std::span<std::byte> target, const std::function<void(std::byte *)> &fill);
  /// Waits for the compute stream.
  std::string read(std::span<const std::byte> source);

  // Compute.
  /// These queue a copy of a flat tensor, which may change the dtype, and a sum into one.
  virtual void copyOn(Stream &stream, const at::Tensor &target, const at::Tensor &source) = 0;
  virtual void addOn(Stream &stream, const at::Tensor &target, const at::Tensor &source) = 0;
  /// Empty where the device leaves the operator to ATen.
  virtual Kernel findKernel(std::string_view op) = 0;
  /// Throws if the device cannot run the kernels.
  virtual LoadedCode load(const GeneratedCode &code) = 0;

  /// The seed of the micro-batch that is queued next.
  void setSeed(uint64_t seed) { seed_ = seed; }
  uint64_t seedOf(uint64_t randomKey) const { return mix({seed_, randomKey}); }
  /// Runs `call` with ATen's generator at an operator's seed, and puts the generator back.
  virtual void runSeeded(uint64_t randomKey, const std::function<void()> &call) = 0;

  /// For work on any stream. Runs each range's kernel on its gradient times `*scale` and, unless `squares` is null,
  /// writes the sum of the squares of all scaled gradients there. If `skip` is not null and `*skip` is not 0, no range
  /// changes and the sum is 0. With `adds`, it adds to `*squares`. All three numbers are in device memory.
  virtual void update(std::span<const UpdateRange> ranges, const double *scale, const double *skip, double *squares,
                      bool adds) = 0;

  virtual bool canRecord() const { return false; }
  /// Records what `queue` queues, and runs none of it. That may make up to `seededCalls` calls of `runSeeded`,
  /// must not synchronise, and must leave the compute stream waiting for all that it gave the others.
  ///
  /// A device's recordings must all be destroyed together, with the streams drained.
  virtual std::unique_ptr<Recording> record(const std::function<void()> &queue, int64_t seededCalls);
  /// Throws if `record` would, and involves no other rank. The result is null or must be destroyed with the recordings,
  /// and is not to be replayed.
  virtual std::unique_ptr<Recording> tryRecording(const std::function<void()> & /*queue*/, int64_t /*seededCalls*/) {
    return nullptr;
  }

private:
  uint64_t seed_ = 0;
};

} // namespace fsdpc
