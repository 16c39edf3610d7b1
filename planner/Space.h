#pragma once

#include "planner/Defaults.h"

namespace fsdpc::planner {

/// A slot of the plan that the search may change.
struct Decision {
  int slot = 0;
  std::vector<uint8_t> options;
  /// The corresponding decisions of a model's repeated blocks have the same family.
  std::string family;
};

/// How the calls use a tensor.
struct TensorUse {
  int maker = 0;
  std::vector<int> forwardReaders;
  bool isSaved = false;
  /// Whether forward makes the tensor with calls that can be repeated, and it is large enough for that to matter.
  bool isWorthRecomputing = false;
  /// Whether forward makes the tensor, it can be copied as a whole, and it is large enough for that to matter.
  bool isWorthMoving = false;
};
std::vector<TensorUse> findTensorUses(const Graph &graph);

/// The tiers that a plan may use besides the device.
struct Offloading {
  std::vector<Tier> tiers;
  /// What a rank may take of its host's memory.
  int64_t hostBytes = INT64_MAX;
};

/// All the plans for a graph.
struct Space {
  Space(const Graph &graph, const Defaults &defaults, Offloading offloading = {});

  /// Gives a slot a value that the search may not change.
  void fix(int slot, uint8_t value);

  /// The default plan, with the values that have been fixed.
  Plan start;
  std::vector<Decision> decisions;
  Offloading offloading;
};

} // namespace fsdpc::planner
