#pragma once

#include "llvm/Support/Error.h"
#include "llvm/Support/JSON.h"

namespace fsdpc::planner {

/// The newest version of the description's format. Every older one is read too.
inline constexpr int64_t kMachineVersion = 2;

/// Rates are those of one rank, in one direction.
struct Link {
  double gatherBytesPerSecond = 1;
  double reduceBytesPerSecond = 1;
  double hopSeconds = 0;
  /// What compute loses while the link is busy: 1 where a collective runs on compute's own core.
  double computeShare = 0;
};

/// A host's memory. The size and the update's rate are for all of the host's ranks together.
struct HostMemory {
  int64_t bytes = 0;
  /// Between the memory and one GPU, in each direction.
  double copyBytesPerSecond = 1;
  double updateBytesPerSecond = 1;
};

/// Rates are for all of a host's ranks together.
struct Disk {
  double readBytesPerSecond = 1;
  double writeBytesPerSecond = 1;
  double latencySeconds = 0;
  /// What a rank's compute loses while it has the disk to itself.
  double computeShare = 0;
};

struct Flops {
  double wide = 1;
  /// The rate for operands of 16 bits.
  double narrow = 1;
};

/// How a GPU's matmuls divide their work. Without processors, every shape has the same rate.
struct Tiles {
  double rows = 1;
  double columns = 1;
  double processors = 0;
  /// A tile takes as long as if its sum had so many more terms.
  double idleDepth = 0;
};

/// A GPU that would draw more than its limit lowers its clock.
struct Power {
  double limitWatts = 1;
  /// What it would draw for matmuls at their full rate.
  double demandWatts = 1;
};

/// What the cost model knows of a cluster. docs/planning.md describes each field.
struct Machine {
  std::string name;
  bool isGpu = false;
  int64_t memoryBytes = 0;
  int64_t runtimeBytes = 0;
  int64_t ranksPerHost = 1;
  int64_t threads = 1;
  Flops matmul;
  Flops attention;
  double streamBytesPerSecond = 1;
  double updateBytesPerSecond = 1;
  double callSeconds = 0;
  Link insideHost;
  Link betweenHosts;
  HostMemory host;
  Disk disk;
  Tiles tiles;
  Power power;
  /// The share of its rate that attention keeps with a window, documents or a part of the queries.
  double windowShare = 1;
  /// The JSON from which the machine was read.
  llvm::json::Value description = nullptr;

  /// `source` names the text in an error.
  static llvm::Expected<Machine> parse(llvm::StringRef text, llvm::StringRef source);
  /// `name` is a built-in machine, "local" or a file. An empty name stands for the local machine if that has the
  /// target, and otherwise for a built-in one.
  static llvm::Expected<Machine> load(llvm::StringRef name, bool isGpuByDefault);

  /// The share of the full clock that the power limit leaves. A flop is taken to cost the same energy at any clock.
  double clockShare() const { return std::min(1.0, power.limitWatts / power.demandWatts); }
  /// Scales a CPU's compute to another number of threads. A count of 0 changes nothing.
  void useThreads(int64_t count);
};

/// Parses JSON from a user's file. Nesting is bounded, since the parser recurses.
llvm::Expected<llvm::json::Value> parseJson(llvm::StringRef text);

} // namespace fsdpc::planner
