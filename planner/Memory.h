#pragma once

#include "planner/Placement.h"
#include "planner/Schedule.h"

#include <array>

namespace fsdpc::planner {

/// What the arena holds.
enum Content : uint8_t { kGatheredWeights, kWholeGradients, kActivations, kContents };
using BytesByContent = std::array<int64_t, kContents>;

/// What a schedule takes off a rank's device.
struct Offloaded {
  Offloaded() = default;
  Offloaded(const Graph &graph, const Schedule &schedule);

  int64_t inTier(Tier tier) const;

  /// By tier: the bytes of each store, and then those of activations.
  std::array<std::array<int64_t, kStores + 1>, kTiers> bytes = {};
  /// What the update's functions need of the arena, for copies of their operands.
  int64_t stagingBytes = 0;
  /// The graph's footprint without what has left the device.
  Footprint footprint;
};

/// The buffers of a schedule's arena. The object reuses its memory from one schedule to the next.
class Arena {
public:
  explicit Arena(const Graph &graph) : graph(graph) {}

  void follow(const Schedule &schedule);

  /// The bytes that are alive at each step.
  const std::vector<int64_t> &liveBytes();
  std::vector<BytesByContent> liveBytesByContent() const;
  /// The size that the program allocates. It includes the holes between buffers, and does for the other functions too.
  int64_t placedBytes() const;
  const Offloaded &getOffloaded() const { return offloaded; }

private:
  int start(int64_t bytes, Content content, int64_t step, bool isKept = false);
  void followMove(const Schedule::Collective &copy, Schedule::Step::Kind kind, int64_t at);
  void followCall(const Schedule &schedule, Schedule::Step step, int64_t at, bool isBackward);

  const Graph &graph;
  Offloaded offloaded;
  int64_t steps = 0;
  std::vector<Lifetime> buffers;
  std::vector<Content> contents;
  /// The present buffer of each tensor, segment's gradient and member of a gather.
  std::vector<int> ofTensor;
  std::vector<int> ofRepeat;
  std::vector<int> ofGradient;
  std::vector<int> ofMember;
  std::vector<int64_t> live;
};

/// What fills a rank at a schedule's peak, by name. The parts add up to the plan's memory.
std::vector<std::pair<std::string, int64_t>> describePeak(const Graph &graph, const Schedule &schedule);

} // namespace fsdpc::planner
