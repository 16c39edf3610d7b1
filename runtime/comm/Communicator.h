#pragma once

#include "runtime/device/Memory.h"
#include "runtime/device/Stream.h"

#include <string>
#include <vector>

namespace fsdpc {

/// One segment of a bucket: this rank's shard, and room for all the shards in rank order.
struct Transfer {
  std::byte *shard = nullptr;
  std::byte *whole = nullptr;
  int64_t shardBytes = 0;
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

  virtual void allGather(Stream &stream, std::vector<Transfer> bucket) = 0;
  /// Sums floats. With `accumulate`, it adds the sum to the shard.
  virtual void reduceScatter(Stream &stream, std::vector<Transfer> bucket, bool accumulate) = 0;
  virtual void allReduce(Stream &stream, std::span<const double> values, double *sums) = 0;
};

} // namespace fsdpc
