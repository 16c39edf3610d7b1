#pragma once

#include "runtime/device/Memory.h"
#include "runtime/device/Stream.h"
#include "runtime/device/Update.h"

#include <fsdpc/program_abi.h>

#include <c10/core/Device.h>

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
  /// All that a random operator's numbers depend on.
  uint64_t seed = 0;
};

/// A device's own implementation of an operator. It returns false to leave a call to ATen.
using Kernel = std::function<bool(const KernelCall &)>;

/// Where a rank computes. Compute is issued on the compute stream by the thread that runs the program.
class Device {
public:
  virtual ~Device() = default;

  virtual c10::Device torchDevice() const = 0;
  virtual std::unique_ptr<Memory> reserve(int64_t bytes) = 0;
  virtual Stream &stream(fsdpc_stream kind) = 0;

  /// Runs `program` with ATen's temporaries drawn from the device's pool.
  virtual void runProgram(const std::function<void()> &program) = 0;
  /// Runs `call` with ATen's generator at `seed`, and puts the generator back.
  virtual void runSeeded(uint64_t seed, const std::function<void()> &call) = 0;
  /// Queues a copy of a flat tensor, which may change the dtype.
  virtual void copyOn(Stream &stream, const at::Tensor &target, const at::Tensor &source) = 0;
  /// Empty where the device leaves the operator to ATen.
  virtual Kernel findKernel(std::string_view op) = 0;

  /// Steps each range with its scaled gradients and, unless `squares` is null, writes the sum of
  /// their squares there, in device memory.
  virtual void update(std::span<const UpdateRange> ranges, GradientScale scale, double *squares) = 0;
  /// Writes that sum alone.
  virtual void sumSquares(std::span<const UpdateRange> ranges, GradientScale scale, double *squares) = 0;
};

} // namespace fsdpc
