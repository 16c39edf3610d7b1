#pragma once

#include "runtime/device/Memory.h"
#include "runtime/device/Stream.h"
#include "runtime/support/Dtype.h"

#include <array>
#include <limits>
#include <optional>
#include <string>
#include <vector>

namespace fsdpc {

/// One segment of a bucket: this rank's shard, and room for all the process group's shards in order.
struct Transfer {
  std::byte *shard = nullptr;
  std::byte *whole = nullptr;
  int64_t shardBytes = 0;
  /// For sums: float32 or float64.
  c10::ScalarType dtype = c10::ScalarType::Float;
  /// If the communicator `handsOnSums`: a reduce-scatter gives this each chunk of the shard, with its
  /// offset in bytes, while that is in the cache, and does not write the shard.
  std::function<void(int64_t, std::span<const std::byte>)> takeSums = nullptr;
};

/// The ranks that take part in a collective together. All ranks issue it, each with its own process group.
struct ProcessGroup {
  int first = 0;
  int stride = 1;
  int size = 1;

  /// If the group skips an axis of the mesh, it consists of runs of so many members, which start `runStride` apart.
  int runSize = std::numeric_limits<int>::max();
  int runStride = std::numeric_limits<int>::max();

  int member(int index) const { return first + (index / runSize * runStride) + (index % runSize * stride); }
  int indexOf(int rank) const { return ((rank - first) / runStride * runSize) + ((rank - first) % runStride / stride); }
  bool contains(int rank) const { return rank >= first && indexOf(rank) < size && member(indexOf(rank)) == rank; }
  /// What the process groups of one collective have in common.
  std::array<int, 4> shape() const { return {stride, size, runSize, runStride}; }
};

/// Bytes that one rank holds and others of its process group want.
struct Piece {
  /// The holder's index in the process group.
  int owner = 0;
  /// Where this rank would hold them, if it were the owner.
  const std::byte *source = nullptr;
  /// Null if this rank does not want them.
  std::byte *target = nullptr;
  int64_t bytes = 0;
  /// If not all may want them: the ranks that do, as far as they are in the process group.
  std::optional<ProcessGroup> audience = std::nullopt;

  bool isFor(int rank) const { return !audience || audience->contains(rank); }
};

/// How an all-reduce combines the ranks' values. A maximum keeps NaN, except under NCCL.
enum class Reduction : uint8_t { Sum, Maximum };

/// What errors call the collectives.
enum class Collective : uint8_t { None, AllGather, Broadcast, ReduceScatter, AllReduce };

constexpr const char *describe(Collective kind) {
  constexpr std::array kNames = {"a collective", "an all-gather", "an uneven gather", "a reduce-scatter",
                                 "an all-reduce"};
  return kNames.at(static_cast<size_t>(kind));
}

/// Joins the ranks of a job. Every rank makes the same calls, from one thread.
///
/// Collectives are queued on a stream. Gathers are ordered among themselves, and so are reductions;
/// the two kinds may run at once. Sums are taken from the first member upwards, except by NCCL.
class Communicator {
public:
  virtual ~Communicator() = default;

  virtual int rank() const = 0;
  virtual int size() const = 0;

  /// Gives each rank every rank's message, on the host. It blocks.
  virtual std::vector<std::string> exchange(const std::string &message) = 0;

  /// Collective, with no other in flight. Each process group needs it before its first collective.
  virtual void prepare(ProcessGroup /*group*/) {}
  /// Collective. What a collective sends must lie in registered memory, and in the same one on every
  /// rank. Unless the device is the host, so must what it receives.
  virtual void registerMemory(const Memory & /*memory*/) {}
  /// Involves no other rank. Memory that is not registered is ignored.
  virtual void unregisterMemory(const Memory & /*memory*/) {}

  /// A shard may lie at its own place in the whole.
  virtual void allGather(Stream &stream, ProcessGroup group, std::vector<Transfer> bucket) = 0;
  /// An uneven gather, and ordered with the gathers.
  virtual void broadcast(Stream &stream, ProcessGroup group, std::vector<Piece> bucket) = 0;
  /// The same where all sources and targets lie in one registered memory, and each piece's audience has a target.
  virtual void shuffle(Stream &stream, ProcessGroup group, std::vector<Piece> bucket) {
    broadcast(stream, group, std::move(bucket));
  }
  /// With `accumulate`, it adds the sum to the shard. It may change the wholes, and a shard may lie at its own place in
  /// one.
  virtual void reduceScatter(Stream &stream, ProcessGroup group, std::vector<Transfer> bucket, bool accumulate) = 0;
  virtual bool handsOnSums(ProcessGroup /*group*/) const { return false; }
  /// `results` must not overlap `values`.
  virtual void allReduce(Stream &stream, ProcessGroup group, Reduction reduction, std::span<const double> values,
                         double *results) = 0;
  /// Sums the shards, and has no use for wholes. Every member ends with the same bits.
  virtual void allReduceInPlace(Stream &stream, ProcessGroup group, std::vector<Transfer> bucket) = 0;

  /// A failed collective throws a `CommunicationError` from its stream or, where the stream goes on
  /// regardless, from here. So call this before trusting what a stream has computed.
  virtual void check() {}
  /// A rank on this host that has died or left. Any thread may ask.
  virtual std::optional<int> findLostRank() const { return std::nullopt; }
  /// Notes that this rank waits, and returns one on this host that does not. Any thread may ask.
  virtual std::optional<int> findSilentRank() const { return std::nullopt; }
  /// Whether collectives may be part of a `Recording`. All ranks must then record and replay them alike.
  virtual bool isRecordable() const { return true; }
};

} // namespace fsdpc
