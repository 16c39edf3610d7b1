#pragma once

#include "runtime/device/Stream.h"

#include <c10/cuda/CUDAStream.h>

namespace fsdpc::cuda {

class Kernels;

class CudaStream final : public Stream {
public:
  /// `epoch` rises when a capture begins and when it ends. Both happen with all streams joined, so an
  /// event of an earlier epoch has nothing left to order; and CUDA forbids a wait across that border.
  CudaStream(c10::cuda::CUDAStream stream, const uint64_t &epoch, const Kernels &kernels);

  const c10::cuda::CUDAStream &torchStream() const { return stream_; }

  void run(std::function<void()> work) override;
  Event record() override;
  void wait(const Event &event) override;
  void synchronize(const Event &event) override;
  std::function<double()> stamp() override;
  void *handle() override { return stream_.stream(); }
  void note(uint8_t activity) override;
  uint64_t lastNote() const override { return std::atomic_ref(*note_).load(); }

private:
  c10::cuda::CUDAStream stream_;
  const uint64_t &epoch_;
  const Kernels &kernels_;
  /// In pinned host memory, so that reading it takes no CUDA call, and a graph writes it too.
  std::shared_ptr<uint64_t> note_;
  /// An event whose time the host knows, for as long as stamps refer to it.
  std::weak_ptr<CUevent_st> origin_;
  double originSeconds_ = 0;
};

/// Holds the later work of `waiting` until `awaited` has done what it has been given so far.
void order(cudaStream_t awaited, cudaStream_t waiting);

} // namespace fsdpc::cuda
