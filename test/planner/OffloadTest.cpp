#include "planner/Search.h"
#include "test/planner/Graphs.h"

#include <gtest/gtest.h>

namespace fsdpc::planner {
namespace {

constexpr int64_t kShardBytes = 1 << 16;
constexpr int64_t kStateBytes = 3 * kShardBytes;
constexpr int kBlocks = 8;

/// Each block has a shard of weights and two of optimizer state, and is updated early.
Graph withState(const Block &block = {1, 2 * kShardBytes, 1024, 1024}) {
  Graph graph = chainOf(std::vector(kBlocks, block));
  graph.updatesEarly = true;
  for (Segment &segment : graph.segments) {
    segment.movable[kWeights] = {kShardBytes, kShardBytes, kShardBytes};
    segment.movable[kOptimizerState] = {2 * kShardBytes, 2 * kShardBytes, 2 * kShardBytes};
    graph.footprint.weights += kShardBytes;
    graph.footprint.optimizer += 2 * kShardBytes;
  }
  return graph;
}

/// The disk takes so long for each rank's shard, and the host a tenth of that.
Machine withTiers(double diskSeconds) {
  Machine machine = plainMachine(1e-9);
  machine.disk = {2 * kShardBytes / diskSeconds, 2 * kShardBytes / diskSeconds, 0, 0};
  machine.host = {0, 10 * kShardBytes / diskSeconds, 1e30};
  return machine;
}

Offloaded offloadedBy(const Graph &graph, const Found &found) { return {graph, Scheduler(graph).run(found.plan)}; }

TEST(Offloading, MovesOnlyWhatDoesNotFitAndHidesItBehindCompute) {
  const Graph graph = withState();
  const Machine machine = withTiers(0.05);
  const Space space(graph, {}, {{kDisk}});
  Search search(graph, machine, space);
  const Found ample = search.fastestWithin(INT64_MAX / 2);
  EXPECT_EQ(ample.offloadedBytes, 0);
  EXPECT_EQ(offloadedBy(graph, search.smallest()).footprint.fixed(), 0);

  const Found half = search.fastestWithin(kBlocks * kStateBytes * 2 / 3);
  EXPECT_LE(half.bytes, kBlocks * kStateBytes * 2 / 3);
  EXPECT_GT(half.offloadedBytes, 0);
  EXPECT_LT(half.offloadedBytes, kBlocks * kStateBytes * 3 / 4);
  EXPECT_LT(half.seconds, 1.01 * ample.seconds);
}

TEST(Offloading, TakesTheDiskOnlyForWhatTheHostHasNoRoomFor) {
  Graph graph = withState();
  graph.isGpu = true;
  Machine machine = withTiers(5);
  machine.isGpu = true;
  for (const int64_t hostBytes : {kBlocks * kStateBytes * 2, 2 * kStateBytes}) {
    const Space space(graph, {}, {{kHost, kDisk}, hostBytes});
    const Offloaded offloaded = offloadedBy(graph, Search(graph, machine, space).fastestWithin(4 * kStateBytes));
    EXPECT_GT(offloaded.inTier(kHost), 0);
    EXPECT_LE(offloaded.inTier(kHost), hostBytes);
    EXPECT_EQ(offloaded.inTier(kDisk) > 0, hostBytes < kBlocks * kStateBytes);
  }
}

TEST(Offloading, MovesActivationsWhereThatIsFasterThanRecomputingThem) {
  const Graph graph = withState({1, 1024, 64 * kShardBytes, 1024});
  for (const double diskSeconds : {1e-4, 1.0}) {
    const Machine machine = withTiers(diskSeconds);
    const Space space(graph, {}, {{kDisk}});
    const Found found = Search(graph, machine, space).fastestWithin(6 * 64 * kShardBytes);
    EXPECT_EQ(offloadedBy(graph, found).bytes[kDisk][kStores] > 0, diskSeconds < 1);
    EXPECT_EQ(found.seconds < 1.01 * 3 * kBlocks, diskSeconds < 1);
  }
}

} // namespace
} // namespace fsdpc::planner
