#pragma once

#include "runtime/exec/Batch.h"
#include "runtime/state/State.h"

namespace fsdpc {

/// The ranks along the axes `context` and `tensor`. They take turns to bring a micro-batch, and work on it together.
/// Without those axes, a rank is a pool by itself, and nothing here communicates.
class RankPool {
public:
  RankPool(const State &state, Communicator &communicator) : state_(state), communicator_(communicator) {}

  struct Turns {
    /// For each turn that the busiest pool has: the number of this rank's micro-batch, if the turn is this rank's.
    std::vector<std::optional<int64_t>> own;
    /// If this pool has all those turns, and its micro-batches have the same dimensions, these are they.
    std::optional<std::vector<int64_t>> dims = std::nullopt;
    /// How many of the turns this pool has.
    int64_t taken = 0;
  };
  /// Collective. This rank has `count` micro-batches, and the busiest has `maximum`. `bound` may be empty.
  Turns takeTurns(int64_t count, int64_t maximum, std::span<const BoundBatch> bound) const;

  struct Work {
    BoundBatch batch;
    uint64_t seed = 0;
  };
  /// Collective. Hands what at most one rank of the pool brings to all of them. The tensors then lie in `memory`, which
  /// is registered and has `bytesFor` the program.
  std::optional<Work> share(std::optional<Work> own, const Memory *memory) const;
  /// Likewise, and calls `run` with the work, or with null. Meanwhile the buffers that programs write hold the values
  /// of the rank that brought it, and only that rank keeps what is written.
  void runWithBuffers(std::optional<Work> own, const Memory *memory,
                      const std::function<void(const Work *)> &run) const;
  int64_t bytesFor(const Program &program) const;

private:
  const State &state_;
  Communicator &communicator_;
};

} // namespace fsdpc
