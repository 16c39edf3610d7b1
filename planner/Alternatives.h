// The choice among meshes: what is expected of each, which one wins, and why the others lose.
#pragma once

#include "planner/Machine.h"
#include "planner/Space.h"

namespace fsdpc::planner {

/// One way to arrange the ranks.
struct Alternative {
  /// As `--mesh` takes it. It is empty if all ranks are data-parallel.
  std::string mesh;
  int64_t meshRanks = 1;
  int64_t shards = 1;

  /// The time is that of the fastest plan found within the budget. It is 0 if there is none, or none was sought.
  double seconds = 0;
  double computeSeconds = 0;
  double repeatSeconds = 0;
  /// Of that plan or, if nothing fits, of the smallest that was seen.
  int64_t peakBytes = 0;
  /// Why it was not chosen.
  std::string verdict = {};

  bool fits() const { return seconds > 0; }
};

/// What an estimate must stay within.
struct Limits {
  int64_t budgetBytes = 0;
  /// No plan is sought if the calls alone take longer than this.
  double seconds = HUGE_VAL;
};

/// Fills in the figures by a rough search. The graph's state is sharded over `alternative.shards` ranks for that.
void estimate(Graph graph, const Machine &machine, const Space &space, Limits limits, Alternative &alternative);

/// Puts the winner first and the others by their time, and gives each loser its verdict. The list is not empty.
void rank(std::vector<Alternative> &alternatives, int64_t ranks);

llvm::json::Value toJSON(const Alternative &alternative);
bool fromJSON(const llvm::json::Value &value, Alternative &alternative, llvm::json::Path path);

/// Such as "tensor=2, 4 replicas".
std::string nameOf(const Alternative &alternative, int64_t ranks);

} // namespace fsdpc::planner
