#include "planner/Simulate.h"
#include "planner/Memory.h"
#include "planner/Pins.h"
#include "test/planner/Graphs.h"

#include <gtest/gtest.h>

#include <random>

namespace fsdpc::planner {
namespace {

Schedule scheduleWith(const Graph &graph, std::initializer_list<const char *> pins) {
  Space space(graph, {});
  for (const char *pin : pins)
    EXPECT_TRUE(llvm::cantFail(Pin::parse(pin)).apply(graph, space)) << pin;
  return Scheduler(graph).run(space.start);
}

double secondsWith(const Graph &graph, const Machine &machine, std::initializer_list<const char *> pins) {
  return Simulator(graph, machine).stepSeconds(scheduleWith(graph, pins));
}

// Three blocks compute for 9 s. They need five gathers and three reductions, each of which sends 512 bytes.
TEST(Simulator, AddsUpWhatDoesNotOverlap) {
  EXPECT_NEAR(secondsWith(chainOf({{}, {}, {}}), plainMachine(1), {"*:prefetch=0", "*:lag=0"}), 9 + (8 * 0.5), 1e-9);
  EXPECT_NEAR(secondsWith(chainOf({{}, {}, {}}), plainMachine(1, 0, 2), {"*:prefetch=0", "*:lag=0"}), 9 + (8 * 2.5),
              1e-9);
}

TEST(Simulator, ExposesOnlyTheFirstGatherAndTheLastReduction) {
  EXPECT_NEAR(secondsWith(chainOf({{}, {}, {}}), plainMachine(1), {}), 9 + (2 * 0.5), 1e-9);
}

TEST(Simulator, GainsNothingByOverlapWhereCollectivesTakeComputesCore) {
  EXPECT_NEAR(secondsWith(chainOf({{}, {}, {}}), plainMachine(1, 1), {}), 9 + (8 * 0.5), 1e-9);
}

TEST(Simulator, LetsGathersAndReductionsShareTheLink) {
  const Graph graph = chainOf(std::vector<Block>(3, {.seconds = 1e-6}));
  EXPECT_NEAR(secondsWith(graph, plainMachine(2), {"*:prefetch=4", "*:lag=4"}), 8, 1e-4);
}

TEST(Simulator, SendsOnceInAStepWhatIsKept) {
  const Graph graph = chainOf({{}, {}, {}}, 4);
  EXPECT_NEAR(secondsWith(graph, plainMachine(1), {"*:prefetch=0", "*:lag=0", "*:gathered=step", "*:reduce=last"}),
              (4 * 9) + (6 * 0.5), 1e-9);
}

// Each block's sum sends 512 bytes twice.
TEST(Simulator, SumsOverReplicasBesideTheLastBackward) {
  Graph graph = chainOf({{}, {}, {}}, 2);
  graph.shards = 1;
  EXPECT_NEAR(secondsWith(graph, plainMachine(1), {"*:lag=0"}), (2 * 9) + 3, 1e-9);
  EXPECT_NEAR(secondsWith(graph, plainMachine(1), {}), (2 * 9) + 1, 1e-9);
}

TEST(Simulator, TakesTheSlowerLinkOnceARingLeavesItsHost) {
  Graph graph;
  Machine machine = plainMachine(1);
  machine.betweenHosts = {16, 16, 3, 0};
  graph.shards = 8;
  EXPECT_DOUBLE_EQ(Costs(graph, machine).transfer(true, 1024).linkSeconds, 7.0 / 8);
  graph.shards = 16;
  EXPECT_DOUBLE_EQ(Costs(graph, machine).transfer(true, 1024).linkSeconds, 960.0 / (8 * 16));
  EXPECT_DOUBLE_EQ(Costs(graph, machine).transfer(true, 1024).latencySeconds, 2 * 3);
}

TEST(Arena, HoldsOneBlocksInnerTensorWhenAllAreRecomputed) {
  const Graph graph =
      chainOf(std::vector<Block>(4, {.weightBytes = 64, .innerBytes = 1 << 20, .outputBytes = 1 << 15}));
  const auto innerTensorsWith = [&](const char *pin) {
    Arena arena(graph);
    arena.follow(scheduleWith(graph, {pin}));
    return arena.placedBytes() >> 20;
  };
  // One more is a gradient.
  EXPECT_EQ(innerTensorsWith("h.*:recompute=none"), 4 + 1);
  EXPECT_EQ(innerTensorsWith("h.*:recompute=all"), 1 + 1);
  EXPECT_NEAR(secondsWith(graph, plainMachine(1e-9), {"h.*:recompute=all"}), 12 + (4 * 0.5), 1e-6);
}

TEST(Placement, NeverOverlapsLiveBuffers) {
  for (unsigned seed = 0; seed < 100; ++seed) {
    std::mt19937 random(seed);
    const auto below = [&](int64_t limit) { return static_cast<int64_t>(random()) % limit; };
    std::vector<Lifetime> buffers(30);
    for (Lifetime &buffer : buffers) {
      const int64_t first = below(40);
      buffer = {1 + below(1000), first, first + below(15), below(10) == 0};
    }
    const Placement placement = place(buffers);
    for (size_t a = 0; a < buffers.size(); ++a) {
      const int64_t end = placement.offsets[a] + buffers[a].bytes;
      ASSERT_EQ(placement.offsets[a] % kAlignmentBytes, 0);
      ASSERT_LE(end, placement.arenaBytes);
      ASSERT_EQ(buffers[a].isKept, placement.offsets[a] < placement.keptBytes);
      for (size_t b = 0; b < a; ++b) {
        const bool meet =
            buffers[a].isKept || (buffers[a].first <= buffers[b].last && buffers[b].first <= buffers[a].last);
        ASSERT_TRUE(!meet || end <= placement.offsets[b] ||
                    placement.offsets[b] + buffers[b].bytes <= placement.offsets[a]);
      }
    }
  }
}

} // namespace
} // namespace fsdpc::planner
