#pragma once

#include "runtime/device/Device.h"
#include "runtime/device/cuda/AttentionChoice.h"
#include "runtime/device/cuda/KernelLibrary.h"

namespace fsdpc::cuda {

/// The kernels of one GPU, which is the current one at construction: those of Kernels.cu, and its choice of ATen's.
class Kernels {
public:
  Kernels();

  /// As `Device::copyOn`.
  void copy(Stream &stream, const at::Tensor &target, const at::Tensor &source) const;
  /// As `Device::update`, on the current stream.
  void update(std::span<const UpdateRange> ranges, const double *scale, const double *skip, double *squares) const;
  /// A `RowLoss`, on the current stream. A label outside the classes gets a loss of minus infinity.
  void rowLoss(const at::Tensor &logits, const at::Tensor &labels, int64_t ignored, bool wantsGradient,
               const at::Tensor &losses) const;
  /// `aten.sum.dim_IntList` over the rows of a short float32 matrix, such as generated kernels leave. It declines the
  /// rest.
  bool sumColumns(const KernelCall &call) const;
  AttentionChoice &attentionChoice() const { return attentionChoice_; }

private:
  KernelLibrary library_;
  LoadedKernel squaresOfFloat_ = library_.load("fsdpc_squares_f32");
  LoadedKernel squaresOfDouble_ = library_.load("fsdpc_squares_f64");
  LoadedKernel sum_ = library_.load("fsdpc_sum");
  LoadedKernel sumColumns_ = library_.load("fsdpc_sum_columns");
  LoadedKernel round_ = library_.load("fsdpc_round");
  LoadedKernel lossOfFloat_ = library_.load("fsdpc_loss_f32");
  LoadedKernel lossOfBFloat16_ = library_.load("fsdpc_loss_bf16");
  mutable AttentionChoice attentionChoice_;
};

} // namespace fsdpc::cuda
