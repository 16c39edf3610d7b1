#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace fsdpc::planner {

/// The alignment of parameters in a segment, of shards, and of buffers in the arena. It is a cache line, which is
/// also the widest vector.
inline constexpr int64_t kAlignmentBytes = 64;

constexpr int64_t aligned(int64_t bytes) { return (bytes + kAlignmentBytes - 1) / kAlignmentBytes * kAlignmentBytes; }

/// A buffer's size, and when some stream may touch it.
struct Lifetime {
  int64_t bytes = 0;
  /// Both times are inclusive.
  int64_t first = 0;
  int64_t last = 0;
  /// Whether the buffer is kept from one micro-batch to the next. It is then alive together with all others.
  bool isKept = false;
};

struct Placement {
  std::vector<int64_t> offsets;
  int64_t arenaBytes = 0;
  /// The size of the kept buffers, which lie at the bottom of the arena.
  int64_t keptBytes = 0;
};

/// Places buffers so that no two live ones overlap. The arena's size depends only on the order of their times.
Placement place(std::span<const Lifetime> buffers);

} // namespace fsdpc::planner
