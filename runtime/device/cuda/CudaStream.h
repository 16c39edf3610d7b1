#pragma once

#include "runtime/device/Stream.h"

#include <c10/cuda/CUDAStream.h>

namespace fsdpc::cuda {

/// What a device's streams share about captures.
struct CaptureState {
  /// It rises when a capture begins and when it ends. Both happen with all streams joined, so an event of an
  /// earlier epoch has nothing left to order; and CUDA forbids a wait across that border.
  uint64_t epoch = 0;
  bool isOpen = false;
  /// A trial leaves the collectives out.
  bool isTrial = false;
  /// Once a capture has broken, every later call fails too, and says less.
  std::exception_ptr firstFailure = nullptr;
  /// If set, each replay of the graph calls it with the stream that the graph is on.
  std::function<void(Stream &)> afterReplay = nullptr;
};

class CudaStream final : public Stream {
public:
  CudaStream(c10::cuda::CUDAStream stream, CaptureState &capture) : stream_(stream), capture_(capture) {}

  /// `stream` must be a CUDA device's.
  static CudaStream &of(Stream &stream) { return static_cast<CudaStream &>(stream); }
  CaptureState &capture() const { return capture_; }
  cudaStreamCaptureStatus captureStatus() const;
  const c10::cuda::CUDAStream &torchStream() const { return stream_; }

  void run(std::function<void()> work) override;
  void runOnHost(std::function<void()> work) override;
  Event record() override;
  void wait(const Event &event) override;
  void synchronize(const Event &event) override;
  std::function<double()> stamp() override;
  void *handle() override { return stream_.stream(); }

private:
  c10::cuda::CUDAStream stream_;
  CaptureState &capture_;
  /// An event whose time the host knows, for as long as stamps refer to it.
  std::weak_ptr<CUevent_st> origin_;
  double originSeconds_ = 0;
};

/// Holds the later work of `waiting` until `awaited` has done what it has been given so far.
void order(cudaStream_t awaited, cudaStream_t waiting);

} // namespace fsdpc::cuda
