#include "planner/Search.h"
#include "test/planner/Graphs.h"

#include <gtest/gtest.h>

#include <map>

namespace fsdpc::planner {
namespace {

/// For each arena that some plan needs, the shortest step of all plans that need no more.
std::map<int64_t, double> tryEveryPlan(const Graph &graph, const Machine &machine, const Space &space) {
  Scheduler scheduler(graph);
  Simulator simulator(graph, machine);
  Arena arena(graph);
  std::map<int64_t, double> front;
  const auto isBeaten = [&](int64_t bytes, double seconds) {
    const auto above = front.upper_bound(bytes);
    return above != front.begin() && std::prev(above)->second <= seconds;
  };
  Plan plan = space.start;
  const std::function<void(size_t)> choose = [&](size_t number) {
    if (number < space.decisions.size()) {
      for (const uint8_t value : space.decisions[number].options) {
        plan.values[space.decisions[number].slot] = value;
        choose(number + 1);
      }
      return;
    }
    const Schedule &schedule = scheduler.run(plan);
    const double seconds = simulator.stepSeconds(schedule);
    arena.follow(schedule);
    if (isBeaten(std::ranges::max(arena.liveBytes()), seconds) || isBeaten(arena.placedBytes(), seconds))
      return;
    const int64_t bytes = arena.placedBytes();
    std::erase_if(front, [&](const auto &entry) { return entry.first >= bytes && entry.second >= seconds; });
    front[bytes] = seconds;
  };
  choose(0);
  return front;
}

double countPlans(const Space &space) {
  double count = 1;
  for (const Decision &decision : space.decisions)
    count *= static_cast<double>(decision.options.size());
  return count;
}

/// Draws graphs of two to four blocks. Where there are too many plans, it fixes some choices at random.
void compareWithEveryPlan(unsigned graphs, double maxPlans) {
  double worstTime = 1;
  double worstSmallest = 1;
  for (unsigned seed = 0; seed < graphs; ++seed) {
    std::mt19937 random(seed);
    const auto from = [&](int64_t low, int64_t high) {
      return low + (static_cast<int64_t>(random()) % (high - low + 1));
    };
    const auto share = [&](int64_t low, int64_t high) { return static_cast<double>(from(low, high)) / 100; };
    std::vector<Block> blocks(2 + (seed % 3));
    for (Block &block : blocks)
      block = {share(20, 200), 64 * from(4, 64), 64 * from(8, 96), 64 * from(4, 32)};
    Graph graph = chainOf(blocks, std::array{1, 2, 4}[random() % 3]);
    graph.firstUpdate = random() % 2 == 0 ? graph.backwardStart : -1;
    const Machine machine = plainMachine(share(10, 250), share(0, 60), share(0, 50));
    Space space(graph, {});
    while (countPlans(space) > maxPlans) {
      const Decision &decision = space.decisions[random() % space.decisions.size()];
      space.fix(decision.slot, decision.options[random() % decision.options.size()]);
    }

    const std::map<int64_t, double> front = tryEveryPlan(graph, machine, space);
    const Search search(graph, machine, space);
    const int64_t least = search.smallest().bytes;
    worstSmallest = std::max(worstSmallest, static_cast<double>(least) / static_cast<double>(front.begin()->first));
    // The hardest budgets are those at which a faster plan just fits.
    for (const auto &[bytes, seconds] : front) {
      const Found found = Search(search).fastestWithin(std::max(bytes, least));
      EXPECT_LE(found.bytes, std::max(bytes, least)) << "seed " << seed;
      EXPECT_LE(found.seconds, 1.03 * seconds) << "seed " << seed << ", " << bytes << " bytes";
      worstTime = std::max(worstTime, found.seconds / seconds);
    }
  }
  EXPECT_LE(worstSmallest, 1.03);
  std::cout << "at worst " << worstTime << " times the best step, and " << worstSmallest
            << " times the smallest arena\n";
}

TEST(Search, IsWithin3PercentOfTryingEveryPlan) { compareWithEveryPlan(12, 1e5); }

// It takes minutes; --gtest_also_run_disabled_tests runs it. No choice is fixed in its graphs of two blocks.
TEST(Search, DISABLED_IsWithin3PercentOfTryingEveryPlanOfManyGraphs) { compareWithEveryPlan(60, 3e6); }

TEST(Search, FindsTheSamePlanEachTimeAndKeepsWhatIsFixed) {
  const Graph graph = chainOf(std::vector<Block>(12, {.innerBytes = 4096}), 4);
  const Machine machine = plainMachine(2);
  Space space(graph, {});
  space.fix(Plan::slotOf(3, kResidency), kForTheStep);
  const int64_t bytes = 2 * Search(graph, machine, space).smallest().bytes;
  const Found found = Search(graph, machine, space).fastestWithin(bytes);
  EXPECT_EQ(found.plan, Search(graph, machine, space).fastestWithin(bytes).plan);
  EXPECT_EQ(Search(graph, machine, space).smallest().plan.of(3, kResidency), kForTheStep);
}

} // namespace
} // namespace fsdpc::planner
