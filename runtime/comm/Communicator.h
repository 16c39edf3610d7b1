#pragma once

#include "runtime/device/Memory.h"
#include "runtime/device/Stream.h"

#include <c10/core/ScalarType.h>

#include <string>
#include <vector>

namespace fsdpc {

/// One segment of a bucket: this rank's shard, and room for all the team's shards in order.
struct Transfer {
  std::byte *shard = nullptr;
  std::byte *whole = nullptr;
  int64_t shardBytes = 0;
  /// For sums: float32 or float64.
  c10::ScalarType dtype = c10::ScalarType::Float;
};

/// Bytes that one rank holds and its team wants.
struct Piece {
  /// The holder's index in the team.
  int owner = 0;
  /// Where this rank would hold them, if it were the owner.
  const std::byte *source = nullptr;
  /// Null if this rank does not want them.
  std::byte *target = nullptr;
  int64_t bytes = 0;
};

/// The ranks that take part in a collective together. All ranks issue it, each with its own team.
struct Team {
  int first = 0;
  int stride = 1;
  int size = 1;

  int member(int index) const { return first + (index * stride); }
  int indexOf(int rank) const { return (rank - first) / stride; }
};

/// Joins the ranks of a job. Every rank makes the same calls.
///
/// Collectives are queued on a stream and fail there, with a `CommunicationError`. Gathers are
/// ordered among themselves, and so are reductions; the two kinds may run at once. Sums are taken
/// in a fixed order, so a run repeats bit for bit.
class Communicator {
public:
  virtual ~Communicator() = default;

  virtual int rank() const = 0;
  virtual int size() const = 0;

  /// Gives each rank every rank's message, on the host. It blocks.
  virtual std::vector<std::string> exchange(const std::string &message) = 0;

  /// What a collective sends must lie in registered memory, at the same offset on every rank.
  virtual void registerMemory(const Memory &memory) = 0;
  /// Involves no other rank. Memory that is not registered is ignored.
  virtual void unregisterMemory(const Memory &memory) = 0;

  /// A shard may lie at its own place in the whole.
  virtual void allGather(Stream &stream, Team team, std::vector<Transfer> bucket) = 0;
  /// An uneven gather, and ordered with the gathers.
  virtual void broadcast(Stream &stream, Team team, std::vector<Piece> bucket) = 0;
  /// With `accumulate`, it adds the sum to the shard.
  virtual void reduceScatter(Stream &stream, Team team, std::vector<Transfer> bucket, bool accumulate) = 0;
  virtual void allReduce(Stream &stream, Team team, std::span<const double> values, double *sums) = 0;
  /// Sums the shards, and has no use for wholes. Every member ends with the same bits.
  virtual void allReduceInPlace(Stream &stream, Team team, std::vector<Transfer> bucket) = 0;
};

} // namespace fsdpc
