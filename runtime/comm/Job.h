#pragma once

#include <chrono>
#include <memory>
#include <optional>
#include <string>

namespace fsdpc {

/// Keys and values that all ranks of a job can reach, through which they first meet.
class RendezvousStore {
public:
  virtual ~RendezvousStore() = default;
  virtual void set(const std::string &key, const std::string &value) = 0;
  /// Waits until some rank has set the key.
  virtual std::string get(const std::string &key) = 0;
};

/// This process's place among the ranks.
struct Job {
  int rank = 0;
  int size = 1;
  /// The same on all ranks, and different from that of any other job on this host.
  std::string name;
  /// The longest that a rank waits for another that is alive.
  std::chrono::duration<double> timeout = std::chrono::minutes(30);

  /// Whether the ranks may be on several hosts. They then meet at the given point or, without one,
  /// at a store on the master: that of `torchrun`'s agent, or one that rank 0 starts.
  bool mayBeSpread = false;
  std::shared_ptr<RendezvousStore> rendezvousStore = nullptr;
  std::string masterAddress = {};
  int masterPort = 0;
  bool hasAgentStore = false;

  /// For one host's part of a job: the number that its rank 0 has in the whole.
  int firstRank = 0;

  /// The job that the variables of `torchrun`, `mpirun` or `srun` describe, if one of them started this process.
  static std::optional<Job> fromEnvironment();
};

/// The first name in one of Slurm's lists, such as "node[07-12,20],login".
std::string firstHostIn(std::string_view list);

/// This rank's share of the cores that the process may use, or OMP_NUM_THREADS where that is set.
int threadsPerRank(int ranksOnHost);

/// "" if it is not set.
std::string variable(const char *name);

} // namespace fsdpc
