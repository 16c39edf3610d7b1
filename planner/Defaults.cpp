#include "planner/Defaults.h"

#include <algorithm>
#include <set>
#include <span>

namespace fsdpc::planner {

SegmentUses::SegmentUses(const Graph &graph)
    : forward{std::vector(graph.segments.size(), -1), std::vector(graph.segments.size(), -1)}, backward(forward),
      gradients(forward) {
  const auto note = [](Ranges &ranges, int segment, int call) {
    if (!ranges.has(segment)) {
      ranges.first[segment] = call;
      ranges.order.push_back(segment);
    }
    ranges.last[segment] = call;
  };
  for (int number = 0; number < std::ssize(graph.calls); ++number) {
    for (const int segment : graph.calls[number].weights)
      note(number < graph.backwardStart ? forward : backward, segment, number);
    for (const int segment : graph.calls[number].gradients)
      note(gradients, segment, number);
  }
  std::ranges::sort(gradients.order, {}, [&](int segment) { return std::pair(gradients.last[segment], segment); });
}

void chooseReshards(const Graph &graph, bool reshardsAfterForward, Plan &plan) {
  const SegmentUses uses(graph);
  // `gathers` holds each call before which some segment is gathered.
  std::set<int> gathers;
  for (int segment = 0; segment < std::ssize(graph.segments); ++segment) {
    plan.set(segment, kResidency, kThroughBackward);
    gathers.insert((uses.forward.has(segment) ? uses.forward : uses.backward).first[segment]);
  }
  if (!reshardsAfterForward || graph.backwardStart == std::ssize(graph.calls))
    return;
  for (const int segment : uses.forward.order) {
    // A segment that backward does not read gets a residency too, since recomputation may read it there.
    const int needed = uses.backward.has(segment) ? uses.backward.first[segment] : graph.backwardStart - 1;
    if (const auto next = gathers.upper_bound(uses.forward.last[segment]); next != gathers.end() && *next <= needed) {
      plan.set(segment, kResidency, kForOnePass);
      gathers.insert(uses.backward.first[segment]);
    }
  }
}

void chooseBuckets(const Graph &graph, int64_t bucketBytes, Plan &plan) {
  const auto joinBySize = [&](std::span<const int> order, Choice choice, int64_t Segment::*bytesOf) {
    int64_t bytes = 0;
    for (const int segment : order) {
      const bool joins = segment != order.front() && bytes + graph.segments[segment].*bytesOf <= bucketBytes;
      plan.set(segment, choice, joins ? 1 : 0);
      bytes = (joins ? bytes : 0) + graph.segments[segment].*bytesOf;
    }
  };
  const SegmentUses uses(graph);
  joinBySize(uses.forward.order, kJoinsInForward, &Segment::gatheredBytes);

  std::vector<int> gatheredInBackward = uses.backward.order;
  std::erase_if(gatheredInBackward,
                [&](int segment) { return uses.forward.has(segment) && plan.of(segment, kResidency) != kForOnePass; });
  joinBySize(gatheredInBackward, kJoinsInBackward, &Segment::gatheredBytes);

  const std::vector<int> &reduced = uses.gradients.order;
  const auto firstOfBackward = std::ranges::partition_point(
      reduced, [&](int segment) { return uses.gradients.last[segment] < graph.backwardStart; });
  joinBySize({reduced.begin(), firstOfBackward}, kJoinsReduction, &Segment::gradientBytes);
  joinBySize({firstOfBackward, reduced.end()}, kJoinsReduction, &Segment::gradientBytes);
}

void chooseOverlap(const Graph &graph, unsigned prefetch, Plan &plan) {
  const auto lead = static_cast<uint8_t>(2 * std::min(prefetch, kMaxBucketsAhead));
  for (int segment = 0; segment < std::ssize(graph.segments); ++segment) {
    plan.set(segment, kLeadInForward, lead);
    plan.set(segment, kLeadInBackward, lead);
    plan.set(segment, kLag, 2);
  }
}

Plan defaultPlan(const Graph &graph, const Defaults &defaults) {
  Plan plan = Plan::serial(graph);
  chooseReshards(graph, defaults.reshardsAfterForward, plan);
  chooseBuckets(graph, defaults.bucketBytes, plan);
  chooseOverlap(graph, defaults.prefetch, plan);
  return plan;
}

} // namespace fsdpc::planner
