#pragma once

#include "planner/Placement.h"
#include "planner/Schedule.h"

#include <array>

namespace fsdpc::planner {

/// What the arena holds.
enum Content : uint8_t { kGatheredWeights, kWholeGradients, kActivations, kContents };
using BytesByContent = std::array<int64_t, kContents>;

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

private:
  int start(int64_t bytes, Content content, int64_t step, bool isKept = false);
  void followCall(const Schedule &schedule, Schedule::Step step, int64_t at, bool isBackward);

  const Graph &graph;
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
