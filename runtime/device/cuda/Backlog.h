#pragma once

#include "runtime/device/Stream.h"

#include <deque>
#include <mutex>
#include <optional>
#include <thread>

namespace fsdpc::cuda {

/// The collectives that have been queued and have not finished. It follows them by the events behind them, which costs
/// the GPU nothing.
class Backlog {
public:
  using Clock = std::chrono::steady_clock;
  struct Oldest {
    const char *activity;
    /// Since it was queued, or since the one before finished.
    Clock::duration waited;
  };

  explicit Backlog(int gpu);

  /// `end` must not have been recorded in a capture.
  void add(const char *activity, const Event &end);
  /// It makes no CUDA call, and so answers while the driver is stuck.
  std::optional<Oldest> oldest() const;

private:
  void follow(const std::stop_token &stop, int gpu);

  mutable std::mutex mutex_;
  std::deque<std::pair<const char *, std::shared_ptr<void>>> pending_;
  Clock::time_point since_;
  std::jthread follower_;
};

} // namespace fsdpc::cuda
