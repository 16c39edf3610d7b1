#pragma once

#include "runtime/cuda/KernelLibrary.h"
#include "runtime/device/Device.h"

namespace fsdpc::cuda {

/// The kernels of Kernels.cu, loaded on the GPU that is current at construction.
class Kernels {
public:
  Kernels();

  /// As `Device::copyOn`.
  void copy(Stream &stream, const at::Tensor &target, const at::Tensor &source) const;
  /// As `Device::update` or, without `changes`, `Device::sumSquares`. The work goes to the current stream.
  void update(std::span<const UpdateRange> ranges, GradientScale scale, bool changes, double *squares) const;
  /// `slot` is host memory that the GPU can reach.
  void note(uint64_t *slot, uint8_t activity, CUstream stream) const;

private:
  KernelLibrary library_;
  LoadedKernel update_ = library_.load("fsdpc_update");
  LoadedKernel sum_ = library_.load("fsdpc_sum");
  LoadedKernel round_ = library_.load("fsdpc_round");
  LoadedKernel note_ = library_.load("fsdpc_note");
};

} // namespace fsdpc::cuda
