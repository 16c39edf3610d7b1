#include "planner/Schedule.h"
#include "planner/Space.h"
#include "test/planner/Graphs.h"

#include <gtest/gtest.h>

#include <random>

namespace fsdpc::planner {
namespace {

using Kind = Schedule::Step::Kind;

/// The collectives and reshards in their order. "g01" starts to gather the segments 0 and 1, "r" starts a reduction,
/// a capital waits, "-" reshards, and "." is a call.
std::string textOf(const Graph &graph, const Plan &plan) {
  const Schedule schedule = Scheduler(graph).run(plan);
  std::string text;
  for (const auto [kind, index] : schedule.steps) {
    if (kind == Kind::Call) {
      text += '.';
    } else if (kind == Kind::Reshard) {
      text += "-" + std::to_string(schedule.members[index]);
    } else if (kind == Kind::Start || kind == Kind::Wait) {
      const Schedule::Collective &collective = schedule.collectives[index];
      text += (collective.isGather ? "gG" : "rR")[kind == Kind::Wait ? 1 : 0];
      for (const int segment : schedule.segmentsOf(collective))
        text += std::to_string(segment);
    }
  }
  return text;
}

TEST(DefaultPlan, PrefetchesOneBucketAndKeepsTheLastBlock) {
  const Graph graph = chainOf({{}, {}, {}});
  EXPECT_EQ(textOf(graph, defaultPlan(graph, {})), "g0G0g1..-0G1g2..-1G2..g1..-2r2G1g0..-1R2r1G0..-0R1r0R0");
}

TEST(DefaultPlan, GathersASegmentAgainOnlyAfterItsReshard) {
  const Graph graph = chainOf({{}, {}, {}});
  EXPECT_EQ(textOf(graph, defaultPlan(graph, {.prefetch = 9})),
            "g0g1g2G0..-0G1..-1g1g0G2....-2r2G1..-1R2r1G0..-0R1r0R0");
}

TEST(DefaultPlan, FillsBucketsWithinEachPass) {
  const Graph graph = chainOf({{}, {}, {}});
  EXPECT_EQ(textOf(graph, defaultPlan(graph, {.prefetch = 0, .bucketBytes = 2048})),
            "g01G01..-0..-1g2G2....-2g10G10..-1r21..-0R21r0R0");
}

TEST(DefaultPlan, CountsABucketThatStaysGatheredOnce) {
  Graph graph = chainOf({{}, {}, {}, {}});
  // Only backward reads the first segment, so its gather starts as backward comes to the bucket of the other three.
  graph.calls[0].weights = graph.calls[1].weights = {1};
  EXPECT_EQ(textOf(graph, defaultPlan(graph, {.reshardsAfterForward = false, .bucketBytes = 4096})),
            "g123G123........g0..-3..-2..-1G0..-0r3210R3210");
}

/// Follows a schedule, and expects that each step finds what it needs.
class Checker {
public:
  Checker(const Graph &graph, const Schedule &schedule)
      : graph(graph), schedule(schedule), weights(graph.segments.size()), gradients(weights) {}

  void run() {
    for (const auto [kind, index] : schedule.steps) {
      if (kind == Kind::Call || kind == Kind::Repeat)
        call(index);
      else if (kind == Kind::Open)
        move(gradients[index], kAbsent, kPresent);
      else if (kind == Kind::Reshard)
        move(weights[schedule.members[index]], kPresent, kAbsent);
      else
        communicate(schedule.collectives[index], kind == Kind::Start);
    }
    EXPECT_EQ(weights, std::vector(weights.size(), kAbsent));
    EXPECT_EQ(gradients, std::vector(gradients.size(), kReduced));
  }

private:
  enum State : uint8_t { kAbsent, kInFlight, kPresent, kReduced };

  static void move(State &state, State from, State to) { EXPECT_EQ(std::exchange(state, to), from); }

  void call(int number) {
    const Call &call = graph.calls[number];
    for (const int segment : call.weights)
      EXPECT_EQ(weights[segment], kPresent);
    for (const int segment : call.gradients)
      EXPECT_EQ(gradients[segment], kPresent);
    EXPECT_FALSE(call.isBarrier && std::ranges::count(weights, kInFlight) > 0);
    EXPECT_FALSE(call.isBarrier && std::ranges::count(gradients, kInFlight) > 0);
    nextCall = std::max(nextCall, number + 1);
  }

  void communicate(const Schedule::Collective &collective, bool starts) {
    for (const int segment : schedule.segmentsOf(collective)) {
      if (collective.isGather)
        move(weights[segment], starts ? kAbsent : kInFlight, starts ? kInFlight : kPresent);
      else
        move(gradients[segment], starts ? kPresent : kInFlight, starts ? kInFlight : kReduced);
      // A reduction that may update the shards must not come before a gather's wait.
      EXPECT_FALSE(graph.firstUpdate >= 0 && collective.isGather && gradients[segment] == kInFlight);
      EXPECT_FALSE(graph.firstUpdate >= 0 && collective.isGather && gradients[segment] == kReduced);
    }
    EXPECT_TRUE(collective.isGather || nextCall >= graph.firstUpdate);
  }

  const Graph &graph;
  const Schedule &schedule;
  std::vector<State> weights;
  std::vector<State> gradients;
  int nextCall = 0;
};

/// A chain whose calls also read other blocks' weights, have gradients before their weights' use, or are barriers.
Graph drawGraph(std::mt19937 &random) {
  const size_t blocks = 2 + (random() % 4);
  Graph graph = chainOf(std::vector<Block>(blocks), 2);
  for (Call &call : graph.calls) {
    if (random() % 3 == 0)
      call.weights.clear();
    if (random() % 4 == 0)
      call.weights.push_back(static_cast<int>(random() % blocks));
    call.isBarrier = random() % 10 == 0;
    call.isRepeatable = !call.isBarrier;
  }
  graph.firstUpdate = random() % 2 == 0 ? graph.backwardStart + static_cast<int>(random() % 4) : -1;
  return graph;
}

TEST(Scheduler, GivesEveryPlanAValidSchedule) {
  for (unsigned seed = 0; seed < 2000 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    const Graph graph = drawGraph(random);
    const Space space(graph, {});
    Plan plan = space.start;
    for (const Decision &decision : space.decisions)
      plan.values[decision.slot] = decision.options[random() % decision.options.size()];
    Checker(graph, Scheduler(graph).run(plan)).run();
  }
}

TEST(Scheduler, GivesTheDefaultScheduleRuleByRule) {
  for (unsigned seed = 0; seed < 500; ++seed) {
    std::mt19937 random(seed);
    const Graph graph = drawGraph(random);
    const Defaults defaults{seed % 4 != 0, seed % 3, 1024 * static_cast<int64_t>(random() % 4)};
    Plan plan = Plan::serial(graph);
    chooseReshards(graph, defaults.reshardsAfterForward, plan);
    plan = serialPlanOf(graph, Scheduler(graph).run(plan));
    chooseBuckets(graph, defaults.bucketBytes, plan);
    plan = serialPlanOf(graph, Scheduler(graph).run(plan));
    chooseOverlap(graph, defaults.prefetch, plan);
    ASSERT_EQ(textOf(graph, plan), textOf(graph, defaultPlan(graph, defaults))) << "seed " << seed;
  }
}

} // namespace
} // namespace fsdpc::planner
