#include "runtime/device/cpu/CpuStreams.h"

#include <pthread.h>

namespace fsdpc {

void InlineStream::wait(const Event &event) {
  if (event.stream != nullptr)
    event.stream->synchronize(event);
}

ThreadStream::ThreadStream(const char *name) : thread_([this] { serve(); }) {
  ::pthread_setname_np(thread_.native_handle(), name);
}

ThreadStream::~ThreadStream() {
  {
    const std::scoped_lock lock(mutex_);
    stopping_ = true;
  }
  changed_.notify_all();
  thread_.join();
}

void ThreadStream::run(std::function<void()> work) {
  {
    const std::scoped_lock lock(mutex_);
    queue_.push_back(std::move(work));
    ++given_;
  }
  changed_.notify_all();
}

Event ThreadStream::record() {
  const std::scoped_lock lock(mutex_);
  return {this, given_};
}

void ThreadStream::wait(const Event &event) {
  if (event.stream != nullptr && event.stream != this)
    run([event] { event.stream->synchronize(event); });
}

void ThreadStream::synchronize(const Event &event) {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return finished_ >= event.mark; });
  if (failure_)
    std::rethrow_exception(failure_);
}

void ThreadStream::serve() {
  std::unique_lock lock(mutex_);
  while (true) {
    changed_.wait(lock, [&] { return stopping_ || !queue_.empty(); });
    if (queue_.empty())
      return;
    const std::function<void()> work = std::move(queue_.front());
    queue_.pop_front();
    std::exception_ptr failure = failure_;
    lock.unlock();
    try {
      if (!failure)
        work();
    } catch (...) {
      failure = std::current_exception();
    }
    lock.lock();
    failure_ = failure;
    ++finished_;
    changed_.notify_all();
  }
}

} // namespace fsdpc
