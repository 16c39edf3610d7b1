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
  /// The values of these three are tiers, and they are in the order of `Store`.
  kWeightsIn,
  kGradientIn,
  kOptimizerStateIn,
  kUpdatesOnHost,
  kChoices,
};

/// The maximum lead or lag, in whole buckets.
inline constexpr unsigned kMaxBucketsAhead = 100;

constexpr Choice choiceOf(Store store) { return static_cast<Choice>(int{kWeightsIn} + store); }

/// What a plan chooses for a tensor that backward reads: it is kept, recomputed, or moved to a tier and back.
///
/// A move's reach says for how long its copies may run beside compute: not at all, for half a block or for a whole one.
struct Fate {
  static constexpr uint8_t kKept = 0;
  static constexpr uint8_t kRecomputed = 1;
  static constexpr int kReaches = 3;

  static constexpr uint8_t moved(Tier tier, int reach) { return 2 + ((tier - kHost) * kReaches) + reach; }
  static constexpr Tier tierOf(uint8_t fate) {
    return fate > kRecomputed ? static_cast<Tier>(kHost + ((fate - 2) / kReaches)) : kDevice;
  }
  static constexpr int reachOf(uint8_t fate) { return (fate - 2) % kReaches; }
};

/// A plan holds one value for each choice of each segment, and then the fate of each tensor.
struct Plan {
  std::vector<uint8_t> values;

  /// Each collective moves one segment and overlaps nothing, nothing stays gathered or is recomputed, and the state
  /// lies where it is declared.
  static Plan serial(const Graph &graph) {
    Plan plan{std::vector<uint8_t>(slotOf(graph, static_cast<int>(graph.tensorBytes.size())))};
    for (int segment = 0; segment < std::ssize(graph.segments); ++segment) {
      const Places &declared = graph.segments[segment].declared;
      for (const Store store : {kWeights, kGradient, kOptimizerState})
        plan.set(segment, choiceOf(store), declared.tiers[store]);
      plan.set(segment, kUpdatesOnHost, declared.updatesOnHost ? 1 : 0);
    }
    return plan;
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
