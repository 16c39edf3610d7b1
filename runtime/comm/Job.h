#pragma once

#include <chrono>
#include <optional>
#include <string>

namespace fsdpc {

/// This process's place among the ranks.
struct Job {
  int rank = 0;
  int size = 1;
  /// The same on all ranks, and different from that of any other job on this host.
  std::string name;
  /// The longest that a rank waits for another that is alive.
  std::chrono::duration<double> timeout = std::chrono::minutes(30);

  /// The job that `torchrun`'s variables describe, if they are set.
  static std::optional<Job> fromEnvironment();
};

/// This rank's share of the cores that the process may use, or OMP_NUM_THREADS where that is set.
int threadsPerRank(int ranks);

} // namespace fsdpc
