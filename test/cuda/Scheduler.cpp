#include "test/cuda/Scheduler.h"

#include "runtime/support/Error.h"
#include "test/cuda/Devices.h"
#include "test/cuda/Memory.h"
#include "test/cuda/Rules.h"

#include <chrono>
#include <condition_variable>
#include <csignal>
#include <deque>
#include <map>
#include <random>
#include <thread>

using namespace std::chrono_literals;

namespace fsdpc::standin {
namespace {

/// How long work stays queued while the host does not wait for it.
constexpr auto kLag = 20ms;
constexpr auto kPeerPollInterval = 300us;

/// Disjoint ranges of addresses: the end of each, by its start.
class Ranges {
public:
  /// Returns false if the range was there already.
  bool add(uintptr_t start, uintptr_t end) {
    auto next = ends_.upper_bound(start);
    if (next != ends_.begin() && std::prev(next)->second >= start)
      --next;
    if (next != ends_.end() && next->first <= start && end <= next->second)
      return false;
    for (; next != ends_.end() && next->first <= end; next = ends_.erase(next)) {
      start = std::min(start, next->first);
      end = std::max(end, next->second);
    }
    ends_[start] = end;
    return true;
  }

  bool overlaps(const Ranges &other) const {
    return std::ranges::any_of(ends_, [&](const auto &range) {
      const auto after = other.ends_.lower_bound(range.second);
      return after != other.ends_.begin() && std::prev(after)->second > range.first;
    });
  }

private:
  std::map<uintptr_t, uintptr_t> ends_;
};

struct Task {
  Work work;
  VectorClock clock;
  std::chrono::steady_clock::time_point submitted;
  Ranges reads = {};
  Ranges writes = {};
};

struct Queue {
  std::deque<Task> pending;
  /// Work that has run, and that later work might not come after.
  std::deque<Task> finished;
};

struct Scheduler {
  std::mutex mutex;
  std::condition_variable hasWork;
  std::condition_variable hasProgressed;
  std::deque<Queue> queues;
  VectorClock submitted;
  VectorClock collectives;
  VectorClock finished;
  /// What some thread has waited for.
  VectorClock awaited;
  int waiters = 0;
  bool hasThread = false;
};

// It outlives static destructors, some of which call CUDA.
Scheduler &scheduler() {
  static auto *const kScheduler = new Scheduler();
  return *kScheduler;
}

// No destructor runs for it, for the same reason.
VectorClock &hostClock() {
  union Kept {
    Kept() : clock() {}
    ~Kept() {} // NOLINT(modernize-use-equals-default)
    VectorClock clock;
  };
  thread_local Kept kept;
  return kept.clock;
}

thread_local Task *running = nullptr;

bool isReady(size_t queue, const Task &task) {
  const Scheduler &self = scheduler();
  for (size_t other = 0; other < task.clock.size(); ++other)
    if (other != queue && task.clock[other] > self.finished[other])
      return false;
  return self.waiters > 0 || (std::chrono::steady_clock::now() - task.submitted > kLag && !isPlanted("hold"));
}

void checkForRaces(const Task &task) {
  for (size_t queue = 0; queue < scheduler().queues.size(); ++queue) {
    const std::deque<Task> &finished = scheduler().queues[queue].finished;
    for (auto other = finished.rbegin(); other != finished.rend() && other->clock[queue] > task.clock[queue]; ++other)
      if (task.writes.overlaps(other->writes) || task.writes.overlaps(other->reads) ||
          task.reads.overlaps(other->writes))
        breakRule("stream-order",
                  concat(other->work.name, " and ", task.work.name, " use the same memory, and no event orders them"));
  }
}

void forgetAwaitedWork() {
  Scheduler &self = scheduler();
  for (size_t queue = 0; queue < self.queues.size(); ++queue)
    for (auto &finished = self.queues[queue].finished;
         !finished.empty() && finished.front().clock[queue] <= self.awaited[queue];)
      finished.pop_front();
}

/// Returns whether the queue's first piece of work is over.
bool advance(Lock &lock, size_t queue) {
  Scheduler &self = scheduler();
  Task &task = self.queues[queue].pending.front();
  running = &task;
  lock.unlock();
  bool isOver = true;
  try {
    isOver = task.work.step();
  } catch (const std::exception &error) {
    failContext(concat(task.work.name, ": ", error.what()));
  }
  if (isOver)
    task.work.step = nullptr;
  lock.lock();
  if (!isOver)
    return false;
  checkForRaces(task);
  self.finished.raise(queue, task.clock[queue]);
  self.queues[queue].finished.push_back(std::move(task));
  self.queues[queue].pending.pop_front();
  return true;
}

[[noreturn]] void playGpu() {
  // Signals that are sent to the process belong to the host's threads.
  sigset_t signals;
  ::sigfillset(&signals);
  ::sigdelset(&signals, SIGSEGV);
  ::pthread_sigmask(SIG_SETMASK, &signals, nullptr);
  gainAccessToGpuMemory();
  Scheduler &self = scheduler();
  std::minstd_rand random; // NOLINT(bugprone-random-generator-seed)
  for (Lock lock = lockGpu();;) {
    std::vector<size_t> ready;
    for (size_t queue = 0; queue < self.queues.size(); ++queue)
      if (!self.queues[queue].pending.empty() && isReady(queue, self.queues[queue].pending.front()))
        ready.push_back(queue);
    std::ranges::shuffle(ready, random);
    if (std::ranges::any_of(ready, [&](size_t queue) { return advance(lock, queue); })) {
      self.hasProgressed.notify_all();
    } else if (self.finished.covers(self.submitted)) {
      forgetAwaitedWork();
      self.hasWork.wait(lock);
    } else {
      self.hasWork.wait_for(lock, ready.empty() ? kLag / 4 : kPeerPollInterval);
    }
  }
}

} // namespace

void VectorClock::raise(size_t queue, uint64_t count) {
  counts_.resize(std::max(counts_.size(), queue + 1));
  counts_[queue] = std::max(counts_[queue], count);
}

void VectorClock::merge(const VectorClock &other) {
  for (size_t queue = other.size(); queue-- > 0;)
    raise(queue, other[queue]);
}

bool VectorClock::covers(const VectorClock &other) const {
  for (size_t queue = 0; queue < other.size(); ++queue)
    if ((*this)[queue] < other[queue])
      return false;
  return true;
}

Lock lockGpu() { return Lock(scheduler().mutex); }

size_t addQueue() {
  scheduler().queues.emplace_back();
  return scheduler().queues.size() - 1;
}

void submit(size_t queue, VectorClock &clock, Work work) {
  Scheduler &self = scheduler();
  if (!std::exchange(self.hasThread, true))
    std::thread(playGpu).detach();
  if (self.finished.covers(self.submitted))
    self.hasWork.notify_one();
  clock.merge(hostClock());
  clock.raise(queue, self.submitted[queue] + 1);
  self.submitted.raise(queue, clock[queue]);
  if (work.isCollective)
    self.collectives.raise(queue, clock[queue]);
  self.queues[queue].pending.push_back({std::move(work), clock, std::chrono::steady_clock::now()});
}

const VectorClock &allSubmitted() { return scheduler().submitted; }
const VectorClock &collectivesSubmitted() { return scheduler().collectives; }

bool query(const VectorClock &clock) {
  if (!scheduler().finished.covers(clock))
    return false;
  hostClock().merge(clock);
  return true;
}

void await(Lock &lock, VectorClock clock) { // NOLINT(performance-unnecessary-value-param): the original may change.
  Scheduler &self = scheduler();
  ++self.waiters;
  self.hasWork.notify_one();
  self.hasProgressed.wait(lock, [&] { return query(clock); });
  --self.waiters;
  self.awaited.merge(clock);
}

const VectorClock &knownToHost() { return hostClock(); }
bool isGpuThread() { return running != nullptr; }
const VectorClock &runningClock() { return running->clock; }

void touch(const void *start, size_t bytes, bool writes) {
  const auto first = reinterpret_cast<uintptr_t>(start);
  if (bytes > 0 && (writes ? running->writes : running->reads).add(first, first + bytes) && !isReachable(start, bytes))
    breakRule("stale-address", concat(running->work.name, " uses memory that is neither mapped nor pinned"));
}

} // namespace fsdpc::standin
