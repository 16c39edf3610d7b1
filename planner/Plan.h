#pragma once

#include "planner/Graph.h"

namespace fsdpc::planner {

/// For how long a segment stays gathered.
enum Residency : uint8_t { kForOnePass, kThroughBackward, kForTheStep };

/// What a plan chooses for each segment.
///
/// A segment that joins travels in the bucket of the segment before it. Leads and lags count half buckets: with a lead
/// of 2, a gather starts when compute moves on to the bucket before; with a lag of 2, a reduction is waited for as the
/// next one starts.
enum Choice : uint8_t {
  kResidency,
  kReducesOnce,
  kJoinsInForward,
  kJoinsInBackward,
  kJoinsReduction,
  kLeadInForward,
  kLeadInBackward,
  kLag,
  kChoices,
};

/// The maximum lead or lag, in whole buckets.
inline constexpr unsigned kMaxBucketsAhead = 100;

/// A plan holds one value for each choice of each segment, and then for each tensor whether backward recomputes it.
struct Plan {
  std::vector<uint8_t> values;

  /// The plan of zeros: each collective moves one segment and overlaps nothing, and nothing is kept or recomputed.
  static Plan serial(const Graph &graph) {
    return {std::vector<uint8_t>(slotOf(graph, static_cast<int>(graph.tensorBytes.size())))};
  }

  static int slotOf(int segment, Choice choice) { return (segment * kChoices) + choice; }
  static int slotOf(const Graph &graph, int tensor) {
    return (static_cast<int>(graph.segments.size()) * kChoices) + tensor;
  }
  uint8_t of(int segment, Choice choice) const { return values[slotOf(segment, choice)]; }
  void set(int segment, Choice choice, uint8_t value) { values[slotOf(segment, choice)] = value; }
  bool operator==(const Plan &) const = default;
};

} // namespace fsdpc::planner
