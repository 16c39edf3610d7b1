#pragma once

#include <cstdint>
#include <functional>

namespace fsdpc {

class Stream;

/// The point that a stream had been given work up to.
struct Event {
  Stream *stream = nullptr;
  uint64_t mark = 0;
};

/// Runs work in the order given, beside the other streams, as a CUDA stream does.
class Stream {
public:
  virtual ~Stream() = default;

  virtual void runOnHost(std::function<void()> work) = 0;
  virtual Event record() = 0;
  /// Holds this stream's later work until `event` has passed.
  virtual void wait(Event event) = 0;
  /// Holds the caller until the mark has passed, and throws if work on this stream has failed.
  virtual void synchronize(uint64_t mark) = 0;
};

} // namespace fsdpc
