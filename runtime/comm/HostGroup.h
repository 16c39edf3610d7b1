#pragma once

#include "runtime/comm/Job.h"
#include "runtime/comm/LocalSocket.h"
#include "runtime/device/cpu/HostMemory.h"

#include <array>
#include <atomic>
#include <memory>
#include <vector>

namespace fsdpc {

/// The ranks of a job on one host: how they meet, signal each other, and notice a death.
class HostGroup {
public:
  /// Returns once all ranks have joined.
  explicit HostGroup(Job job);

  int rank() const { return job_.rank; }
  int size() const { return job_.size; }

  /// Gives each rank every rank's bytes and, unless it is -1, a copy of its descriptor.
  std::vector<Parcel> exchange(const std::string &bytes, int descriptor = -1);

  /// One rank's progress through one ordered series of collectives. Only that rank writes it.
  struct alignas(64) Lane {
    /// The number of the last collective whose input is ready, and of the last that it has finished reading.
    std::atomic<uint32_t> started;
    std::atomic<uint32_t> finished;
    /// Identifies the started collective.
    std::atomic<uint64_t> signature;
    /// In the first lane only: when the rank was last seen to wait for another, on the steady clock.
    std::atomic<int64_t> lastWaited;
    /// Where the first ranges that the started collective sends lie in their memory. Ranks whose programs differ may
    /// have them in different places.
    std::array<int64_t, 1024> offsets;
  };
  static constexpr size_t kLanes = 2;
  Lane &lane(int ofRank, size_t number) const;

  static void publish(std::atomic<uint32_t> &counter, uint32_t value);
  /// Sleeps until a counter of `peer` reaches `value`. `activity` is for the error, should that never happen.
  void await(int peer, const std::atomic<uint32_t> &counter, uint32_t value, const char *activity);

  /// One that has died or left, by its number in the whole job.
  std::optional<int> findLostRank() const;
  /// Notes that this rank waits. Returns one that does not, and so holds up the others, by the same number.
  std::optional<int> findSilentRank() const;

  enum class Fault : uint8_t { None, Gone, Silent, OutOfStep };
  /// Ends the job. All ranks report the first fault that any of them saw.
  [[noreturn]] void fail(Fault fault, int culprit, const char *activity);

private:
  using Clock = std::chrono::steady_clock;

  /// The length of a wait, less any time for which this process was itself suspended.
  class Wait {
  public:
    Clock::duration soFar();

  private:
    Clock::time_point lastLook_ = Clock::now();
    Clock::duration total_ = {};
  };

  void admitRanks();
  void joinRankZero();
  bool isAlive(int peer) const;
  std::atomic<uint32_t> &firstFault() const;
  /// Throws if the job has failed, or `peer` has not answered in time.
  void checkProgress(int peer, Clock::duration waited, const char *activity);
  LocalSocket::Check watch(int peer);
  void send(int peer, std::string_view bytes, int descriptor);
  Parcel receive(int peer);

  Job job_;
  /// By rank. Rank 0 has one to each other rank, and they have one to rank 0.
  std::vector<std::optional<LocalSocket>> links_;
  std::unique_ptr<HostMemory> control_;
};

} // namespace fsdpc
