#pragma once

#include "planner/Memory.h"
#include "planner/Simulate.h"
#include "planner/Space.h"

#include <random>

namespace fsdpc::planner {

struct Found {
  Plan plan;
  double seconds = 0;
  /// The arena, and the part of `Search::movableBytes` that stays on the device.
  int64_t bytes = 0;
  /// The bytes in other tiers.
  int64_t offloadedBytes = 0;
};

/// Looks for good plans by local search. The search counts its effort and reads no clock, so all ranks agree.
///
/// Memory above the limit has a price, which rises until none is left: the cheapest savings are taken first.
class Search {
public:
  /// A rough search moves only whole families and their halves, and can only be asked `roughlyWithin`.
  enum class Effort : uint8_t { Rough, Thorough };
  Search(const Graph &graph, const Machine &machine, const Space &space, Effort kind = Effort::Thorough);

  /// Descends once, and guesses the holes in the arena. The result is above `bytes` if it finds nothing within them.
  Found roughlyWithin(int64_t bytes);

  /// The plan with the fewest bytes that the search finds. It is the same whatever is asked afterwards.
  const Found &smallest() const { return smallestFound; }
  /// `bytes` is at least that of the smallest.
  Found fastestWithin(int64_t bytes);
  /// The part of the graph's footprint that plans may offload. It is 0 without other tiers.
  int64_t movableBytes() const { return movable; }

private:
  struct Score {
    double seconds = 0;
    int64_t peakBytes = 0;
    /// The mean over the steps of the bytes above the limit. It falls where one of many equal peaks does.
    double meanExcess = 0;
    /// The bytes in other tiers, and those for which the host has no room.
    int64_t offloadedBytes = 0;
    int64_t hostExcess = 0;
  };
  /// A move gives some slots one value.
  struct Move {
    std::vector<int> slots;
    uint8_t value = 0;
  };

  void findMoves(Effort kind);
  void findSmallest();
  Score evaluate(const Plan &plan);
  /// What the plan that was evaluated last leaves of `movable` on the device.
  int64_t stayingBytes() const;
  /// The cost of a plan that fits.
  double valueOf(double seconds, int64_t bytes, int64_t offloadedBytes) const;
  double costOf(const Score &score, double price) const;
  /// Takes every move that pays at this price, until none does or the passes are over.
  Score descend(Plan &plan, double price, int passes);
  /// Descends at rising prices, and lowers the limit until the buffers can be placed too.
  void settle(Plan plan, double price);
  /// Keeps the plan that was evaluated last if it is the best so far. Returns its bytes if it was placed, or else 0.
  int64_t consider(const Plan &plan, const Score &score);
  void makeRandomMove(Plan &plan);
  Plan shaken(Plan plan);
  /// Wanders among a small graph's plans that are nearly as good, one of which may leave fewer holes in the arena.
  void anneal();

  const Graph &graph;
  const Space &space;
  Scheduler scheduler;
  Simulator simulator;
  Arena arena;
  int64_t movable = 0;
  /// The moves of whole families come first.
  std::vector<Move> moves;
  size_t familyMoves = 0;
  std::mt19937 random;
  /// Effort is counted in the steps of the schedules that have been evaluated.
  int64_t effort = 0;

  /// The score of the default plan, which is the unit of all costs.
  Score baseline;
  int64_t limitBytes = 0;
  int64_t allowedBytes = 0;
  Found smallestFound;
  Found best;
};

} // namespace fsdpc::planner
