#pragma once

// The thread that plays the GPU. It runs work late and in any order that events allow, and uses vector clocks to
// find accesses that nothing orders.

#include <cstddef>
#include <cstdint>
#include <functional>
#include <mutex>
#include <string>
#include <vector>

namespace fsdpc::standin {

/// For each queue, how many of its pieces of work come before some point.
class VectorClock {
public:
  uint64_t operator[](size_t queue) const { return queue < counts_.size() ? counts_[queue] : 0; }
  size_t size() const { return counts_.size(); }
  void raise(size_t queue, uint64_t count);
  void merge(const VectorClock &other);
  bool covers(const VectorClock &other) const;

private:
  std::vector<uint64_t> counts_;
};

struct Work {
  /// For messages.
  std::string name;
  /// Returns false while it waits for another rank, and is then called again. An exception fails the context.
  std::function<bool()> step;
  bool isCollective = false;
};

using Lock = std::unique_lock<std::mutex>;
/// Guards the scheduler, streams, events and graphs. Work runs without it.
Lock lockGpu();

// These need the lock.
size_t addQueue();
/// Queues work behind `clock`, and advances that past the work.
void submit(size_t queue, VectorClock &clock, Work work);
const VectorClock &allSubmitted();
const VectorClock &collectivesSubmitted();
/// If the GPU has reached `clock`, the calling thread now knows so.
bool query(const VectorClock &clock);
void await(Lock &lock, VectorClock clock);

/// What the calling thread has waited for.
const VectorClock &knownToHost();

// These are for the work that is running.
bool isGpuThread();
const VectorClock &runningClock();
/// Declares an access, and ends the process if it races with another, or its memory is gone.
void touch(const void *start, size_t bytes, bool writes);

} // namespace fsdpc::standin
