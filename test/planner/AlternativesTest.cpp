#include "planner/Alternatives.h"
#include "planner/Costs.h"
#include "test/planner/Graphs.h"

#include <gtest/gtest.h>

namespace fsdpc::planner {
namespace {

TEST(Alternatives, EachLoserIsToldWhatCostItMost) {
  std::vector<Alternative> all = {{.mesh = "refused", .verdict = "it has no rule"},
                                  {.mesh = "large", .peakBytes = 2048},
                                  {.mesh = "slow", .computeSeconds = 15},
                                  {.mesh = "repeats", .seconds = 13, .computeSeconds = 9, .repeatSeconds = 3},
                                  {.mesh = "waits", .seconds = 12, .computeSeconds = 8},
                                  {.mesh = "split", .meshRanks = 2, .seconds = 9.95, .computeSeconds = 9},
                                  {.mesh = "plain", .seconds = 10, .computeSeconds = 9}};
  rank(all, 1);
  std::string verdicts;
  for (const Alternative &each : all)
    verdicts += each.mesh + ": " + each.verdict + "\n";
  EXPECT_EQ(verdicts, "plain: \n"
                      "split: it is about as fast, and splits more\n"
                      "waits: it takes 20% longer, most of all for communication\n"
                      "repeats: it takes 30% longer, most of all for recomputation\n"
                      "slow: its compute alone takes 50% longer\n"
                      "large: its smallest plan takes 2.0 KiB\n"
                      "refused: it has no rule\n");
}

TEST(Costs, AMatmulPaysForItsLastWaveAndForThePowerLimit) {
  const Graph graph;
  Machine machine = plainMachine(1);
  machine.isGpu = true;
  machine.matmul = {1, 1};
  machine.tiles = {.rows = 2, .columns = 2, .processors = 4};
  const auto secondsPerRow = [&](double rows) {
    return Costs(graph, machine).secondsOf(Work{Work::Kind::Matmul, 1, rows, false, 0, {rows, 2, 8, 1}}) / rows;
  };
  const double full = secondsPerRow(8);
  EXPECT_DOUBLE_EQ(secondsPerRow(16), full);
  EXPECT_GT(secondsPerRow(9), 1.3 * full);
  machine.power = {.limitWatts = 500, .demandWatts = 1000};
  EXPECT_DOUBLE_EQ(secondsPerRow(8), 2 * full);
}

TEST(Costs, AnAllToAllSendsToOtherHostsOverEachRanksOwnLink) {
  Machine machine = plainMachine(1);
  machine.betweenHosts = {16, 16, 3, 0};
  EXPECT_DOUBLE_EQ(costOfShuffle(machine, {1024, 8, 1, true}).linkSeconds, 7.0 / 8);
  EXPECT_DOUBLE_EQ(costOfShuffle(machine, {1024, 2, 8, true}).linkSeconds, 512.0 / 16);
}

} // namespace
} // namespace fsdpc::planner
