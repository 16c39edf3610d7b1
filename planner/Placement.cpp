#include "planner/Placement.h"

#include <algorithm>
#include <array>
#include <tuple>

namespace fsdpc::planner {
namespace {

struct Placed {
  int64_t first;
  int64_t last;
  int64_t offset;
  int64_t end;
};

/// The lowest offset at which `buffer` meets no live one. `placed` is sorted by offset.
int64_t findGap(const Lifetime &buffer, const std::vector<Placed> &placed, int64_t offset) {
  for (const Placed &other : placed) {
    if (buffer.first > other.last || other.first > buffer.last)
      continue;
    if (offset + buffer.bytes <= other.offset)
      break;
    offset = std::max(offset, other.end);
  }
  return offset;
}

Placement placeInOrder(std::span<const Lifetime> buffers, const std::vector<size_t> &order, Placement placement) {
  std::vector<Placed> placed;
  for (const size_t number : order) {
    const Lifetime &buffer = buffers[number];
    const int64_t offset = findGap(buffer, placed, placement.keptBytes);
    placed.insert(std::ranges::upper_bound(placed, offset, {}, &Placed::offset),
                  {buffer.first, buffer.last, offset, offset + aligned(buffer.bytes)});
    placement.offsets[number] = offset;
    placement.arenaBytes = std::max(placement.arenaBytes, offset + aligned(buffer.bytes));
  }
  return placement;
}

/// Counts for each buffer how many others start while it is alive.
std::vector<int64_t> findLengths(std::span<const Lifetime> buffers) {
  std::vector<int64_t> starts;
  for (const Lifetime &buffer : buffers)
    if (!buffer.isKept)
      starts.push_back(buffer.first);
  std::ranges::sort(starts);
  std::vector<int64_t> lengths;
  for (const Lifetime &buffer : buffers)
    lengths.push_back(std::ranges::upper_bound(starts, buffer.last) - std::ranges::lower_bound(starts, buffer.first));
  return lengths;
}

} // namespace

Placement place(std::span<const Lifetime> buffers) {
  Placement kept{std::vector<int64_t>(buffers.size())};
  std::vector<size_t> order;
  for (size_t number = 0; number < buffers.size(); ++number) {
    if (buffers[number].isKept) {
      kept.offsets[number] = kept.keptBytes;
      kept.arenaBytes = kept.keptBytes += aligned(buffers[number].bytes);
    } else {
      order.push_back(number);
    }
  }
  // No order is best for all schedules. With recomputation, long lives first leave the fewest holes.
  const std::vector<int64_t> lengths = findLengths(buffers);
  Placement best;
  for (size_t attempt = 0; attempt < 3; ++attempt) {
    std::ranges::sort(order, {}, [&](size_t number) {
      const Lifetime &buffer = buffers[number];
      const auto bytes = static_cast<double>(buffer.bytes);
      const auto length = static_cast<double>(lengths[number]);
      return std::tuple(-std::array{bytes, bytes * length, length}[attempt], -buffer.bytes, buffer.first, number);
    });
    Placement placement = placeInOrder(buffers, order, kept);
    if (attempt == 0 || placement.arenaBytes < best.arenaBytes)
      best = std::move(placement);
  }
  return best;
}

} // namespace fsdpc::planner
