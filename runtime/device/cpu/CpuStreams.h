#pragma once

#include "runtime/device/Stream.h"

#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>

namespace fsdpc {

/// The CPU's compute stream: the calling thread itself.
class InlineStream final : public Stream {
public:
  void run(std::function<void()> work) override { work(); }
  Event record() override { return {}; }
  void wait(const Event &event) override;
  void synchronize(const Event & /*event*/) override {}
};

/// A stream with a thread of its own. After a failure it drops its work, and keeps reporting the failure.
class ThreadStream final : public Stream {
public:
  explicit ThreadStream(const char *name);
  ThreadStream(const ThreadStream &) = delete;
  ThreadStream &operator=(const ThreadStream &) = delete;
  ~ThreadStream() override;

  void run(std::function<void()> work) override;
  Event record() override;
  void wait(const Event &event) override;
  void synchronize(const Event &event) override;

private:
  void serve();

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::function<void()>> queue_;
  uint64_t given_ = 0;
  uint64_t finished_ = 0;
  std::exception_ptr failure_;
  bool stopping_ = false;
  std::thread thread_;
};

} // namespace fsdpc
