#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>

namespace fsdpc {

class Stream;

/// The point that a stream had been given work up to. What the fields mean is that stream's business.
struct Event {
  Stream *stream = nullptr;
  uint64_t mark = 0;
  std::shared_ptr<void> handle = nullptr;
};

/// Runs work in the order given, beside the other streams, as a CUDA stream does.
class Stream {
public:
  virtual ~Stream() = default;

  /// Queues what `work` does to the device's memory. On the CPU that is the function itself, which
  /// may run later or be recorded, so it must own what it captures. On a GPU it is what the function launches.
  virtual void run(std::function<void()> work) = 0;
  /// Queues a function that the host's processor runs in its turn. It must own what it captures, must not throw, and
  /// must not use the device.
  virtual void runOnHost(std::function<void()> work) { run(std::move(work)); }
  virtual Event record() = 0;
  /// Holds this stream's later work until `event` has passed.
  virtual void wait(const Event &event) = 0;
  /// Holds the caller until one of this stream's events has passed, and throws if its work has failed.
  virtual void synchronize(const Event &event) = 0;
  void drain() { synchronize(record()); }

  /// Queues a reading of the clock. Once the stream has been synchronised, the result gives it, in the seconds of
  /// `steady_clock`.
  virtual std::function<double()> stamp() {
    auto seconds = std::make_shared<double>();
    run([seconds] { *seconds = secondsNow(); });
    return [seconds] { return *seconds; };
  }
  static double secondsNow() {
    return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
  }

  /// What the device's own libraries know the stream by.
  virtual void *handle() { return this; }
};

} // namespace fsdpc
