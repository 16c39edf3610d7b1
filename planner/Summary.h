#pragma once

#include "planner/Alternatives.h"
#include "planner/Memory.h"
#include "planner/Simulate.h"

namespace fsdpc::planner {

/// What a user is told about a graph's schedule on a machine. All three must outlive the summary.
struct Summary {
  Summary(const Graph &graph, const Schedule &schedule, const Machine &machine);

  const Graph &graph;
  const Schedule &schedule;
  const Machine &machine;

  /// The caller fills these fields. A number that is 0 is not known.
  std::string model;
  std::string precision;
  /// As `--mesh` takes it.
  std::string mesh;
  /// The meshes that were compared, with this one first.
  std::vector<Alternative> alternatives;
  int64_t tokensPerMicroBatch = 0;
  int64_t budgetBytes = 0;
  int64_t smallestBudgetBytes = 0;

  int64_t peakBytes = 0;
  std::vector<std::pair<std::string, int64_t>> peakParts;
  Offloaded offloaded;
  /// The parts of what lies in the host's memory, and on the disk.
  std::array<std::vector<std::pair<std::string, int64_t>>, kTiers> offloadedParts;
  double stepSeconds = 0;
  /// The parts add up to the step.
  std::vector<std::pair<std::string, double>> stepParts;
  /// The time of all collectives, if each had the link to itself.
  double communicationSeconds = 0;
  int64_t gathers = 0;
  int64_t reductions = 0;
  int64_t repeatedCalls = 0;
  std::vector<std::pair<MicroBatch, Timeline>> timelines;

  /// A segment's choices in the words of the pins, or "-" where it has no such collective.
  struct Choices {
    std::string gathered = "-";
    std::string reduce = "-";
    /// The tiers of its stores, and where its update runs.
    std::array<std::string, kStores> tiers = {"-", "-", "-"};
    std::string update = "-";
    bool operator==(const Choices &) const = default;
  };
  std::vector<Choices> choices;

  /// The mean over all ranks.
  double tokensPerSecond() const {
    const int64_t ofBusyRank = tokensPerMicroBatch * graph.microBatches / graph.busyRanksInPool();
    return stepSeconds > 0
               ? static_cast<double>(ofBusyRank * graph.busyRanks) / static_cast<double>(graph.ranks) / stepSeconds
               : 0;
  }
};

/// The summary as a table for a terminal.
std::string formatTable(const Summary &summary);

} // namespace fsdpc::planner
