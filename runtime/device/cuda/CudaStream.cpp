#include "runtime/device/cuda/CudaStream.h"

#include "runtime/device/cuda/Check.h"

#include <c10/cuda/CUDAGuard.h>

namespace fsdpc::cuda {
namespace {

/// It may be destroyed while work still waits for it.
std::shared_ptr<CUevent_st> recordOn(cudaStream_t stream,
                                     unsigned flags = cudaEventDisableTiming | cudaEventBlockingSync) {
  cudaEvent_t event = nullptr;
  check(cudaEventCreateWithFlags(&event, flags), "create an event");
  std::shared_ptr<CUevent_st> owner(event, cudaEventDestroy);
  check(cudaEventRecord(event, stream), "record an event");
  return owner;
}

} // namespace

void order(cudaStream_t awaited, cudaStream_t waiting) {
  check(cudaStreamWaitEvent(waiting, recordOn(awaited).get(), 0), "wait for an event");
}

cudaStreamCaptureStatus CudaStream::captureStatus() const {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  check(cudaStreamIsCapturing(stream_, &status), "tell whether a stream is captured");
  return status;
}

void CudaStream::run(std::function<void()> work) {
  const c10::cuda::CUDAStreamGuard current(stream_);
  try {
    work();
  } catch (...) {
    if (capture_.isOpen && !capture_.firstFailure)
      capture_.firstFailure = std::current_exception();
    throw;
  }
}

void CudaStream::runOnHost(std::function<void()> work) {
  using Work = std::function<void()>;
  if (capture_.isOpen)
    throw Error("work of the host cannot be part of a graph");
  auto owned = std::make_unique<Work>(std::move(work));
  const auto runOnce = [](void *given) { (*std::unique_ptr<Work>(static_cast<Work *>(given)))(); };
  const c10::cuda::CUDAGuard current(stream_.device());
  check(cudaLaunchHostFunc(stream_, runOnce, owned.get()), "queue work of the host");
  std::ignore = owned.release();
}

Event CudaStream::record() {
  const c10::cuda::CUDAGuard current(stream_.device());
  // A stream that could not join a broken capture would give an event that lies outside it.
  if (capture_.isOpen && captureStatus() != cudaStreamCaptureStatusActive)
    throw Error("an operator made a CUDA call that a capture forbids");
  return {this, capture_.epoch, recordOn(stream_)};
}

void CudaStream::wait(const Event &event) {
  if (event.stream != nullptr && event.stream != this && event.mark == capture_.epoch)
    check(cudaStreamWaitEvent(stream_, static_cast<cudaEvent_t>(event.handle.get()), 0), "wait for an event");
}

void CudaStream::synchronize(const Event &event) {
  const c10::cuda::CUDAGuard current(stream_.device());
  check(cudaEventSynchronize(static_cast<cudaEvent_t>(event.handle.get())), "finish its work");
}

std::function<double()> CudaStream::stamp() {
  const c10::cuda::CUDAGuard current(stream_.device());
  std::shared_ptr<CUevent_st> origin = origin_.lock();
  if (!origin) {
    origin_ = origin = recordOn(stream_, cudaEventDefault);
    check(cudaEventSynchronize(origin.get()), "finish its work");
    originSeconds_ = secondsNow();
  }
  return [origin, start = originSeconds_, event = recordOn(stream_, cudaEventDefault)] {
    float milliseconds = 0;
    check(cudaEventElapsedTime(&milliseconds, origin.get(), event.get()), "read an event's time");
    return start + (milliseconds / 1e3);
  };
}

} // namespace fsdpc::cuda
