#pragma once

#include "planner/Graph.h"
#include "planner/Machine.h"

namespace fsdpc::planner {

/// A collective's time, if it has the machine to itself.
struct TransferCost {
  double latencySeconds = 0;
  double linkSeconds = 0;
  /// The share of the processor that compute loses while the collective is on the link.
  double computeShare = 0;
};

TransferCost costOfShuffle(const Machine &machine, const Shuffle &shuffle);

/// The cost model, for one graph on one machine.
class Costs {
public:
  Costs(const Graph &graph, const Machine &machine);

  double secondsOf(const Work &work) const;
  double secondsOfCall(int call) const { return callSeconds[call]; }
  double secondsOf(const Ending &ending) const;
  /// The time for memory that a collective copies, adds or updates on its own rank.
  double streamSeconds(double bytes) const { return bytes / machine.streamBytesPerSecond; }
  double updateSeconds(double bytes) const { return bytes / machine.updateBytesPerSecond; }
  /// The cost of a collective among the ranks of a replica that have the same slab. The bytes are those of the whole
  /// segments.
  TransferCost transfer(bool isGather, double bytes, int64_t slabs = 1) const;
  TransferCost shuffle(int number) const { return costOfShuffle(machine, graph.shuffles[number]); }
  /// The cost of an all-reduce among the ranks that hold the same shard.
  TransferCost sumOfReplicas(double shardBytes) const;

  /// The cost of copying so many bytes from a tier to the device, and so many back.
  TransferCost copy(Tier tier, double readBytes, double writtenBytes) const;
  /// What the end of a step takes for a segment in these places, beyond its time on the device.
  double offloadedUpdateSeconds(const Segment &segment, const Places &places) const;
  /// The ranks that share a host's memory and its disk.
  int64_t ranksOnHost() const { return std::min(graph.ranks, machine.ranksPerHost); }

private:
  const Graph &graph;
  const Machine &machine;
  std::vector<double> callSeconds;
};

} // namespace fsdpc::planner
