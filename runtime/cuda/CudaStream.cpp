#include "runtime/cuda/CudaStream.h"

#include "runtime/cuda/Check.h"
#include "runtime/cuda/Kernels.h"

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

CudaStream::CudaStream(c10::cuda::CUDAStream stream, const uint64_t &epoch, const Kernels &kernels)
    : stream_(stream), epoch_(epoch), kernels_(kernels) {
  // With unified addressing, the GPU reaches it at the same address.
  void *slot = nullptr;
  check(cudaHostAlloc(&slot, sizeof(uint64_t), cudaHostAllocMapped | cudaHostAllocPortable), "pin host memory");
  note_ = {static_cast<uint64_t *>(slot), cudaFreeHost};
  *note_ = 0;
}

void CudaStream::run(std::function<void()> work) {
  const c10::cuda::CUDAStreamGuard current(stream_);
  work();
}

Event CudaStream::record() {
  const c10::cuda::CUDAGuard current(stream_.device());
  return {this, epoch_, recordOn(stream_)};
}

void CudaStream::wait(const Event &event) {
  if (event.stream != nullptr && event.stream != this && event.mark == epoch_)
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

void CudaStream::note(uint8_t activity) { kernels_.note(note_.get(), activity, stream_); }

} // namespace fsdpc::cuda
