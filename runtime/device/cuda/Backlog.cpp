#include "runtime/device/cuda/Backlog.h"

#include <cuda_runtime_api.h>

#include <condition_variable>

namespace fsdpc::cuda {

Backlog::Backlog(int gpu) : follower_([this, gpu](const std::stop_token &stop) { follow(stop, gpu); }) {}

void Backlog::add(const char *activity, const Event &end) {
  const std::scoped_lock lock(mutex_);
  if (pending_.empty())
    since_ = Clock::now();
  pending_.emplace_back(activity, end.handle);
}

std::optional<Backlog::Oldest> Backlog::oldest() const {
  const std::scoped_lock lock(mutex_);
  return pending_.empty() ? std::nullopt : std::optional(Oldest{pending_.front().first, Clock::now() - since_});
}

void Backlog::follow(const std::stop_token &stop, int gpu) {
  constexpr std::chrono::milliseconds kInterval(50);
  cudaSetDevice(gpu);
  // In the default mode, a query would break a capture that another thread of the process has begun.
  cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
  cudaThreadExchangeStreamCaptureMode(&mode);
  std::condition_variable_any never;
  for (std::unique_lock lock(mutex_); !never.wait_for(lock, stop, kInterval, [&] { return stop.stop_requested(); });) {
    while (!pending_.empty()) {
      std::shared_ptr<void> end = std::move(pending_.front().second);
      lock.unlock();
      // An error ends the wait too: the rank's own thread gets it from its next call.
      if (cudaEventQuery(static_cast<cudaEvent_t>(end.get())) != cudaErrorNotReady)
        end.reset();
      lock.lock();
      if (end) {
        pending_.front().second = std::move(end);
        break;
      }
      pending_.pop_front();
      since_ = Clock::now();
    }
  }
}

} // namespace fsdpc::cuda
