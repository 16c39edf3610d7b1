#pragma once

#include "runtime/program/Manifest.h"

#include <filesystem>

namespace fsdpc {

/// A training executable's command line.
struct Options {
  std::filesystem::path weights;
  std::filesystem::path data;
  std::filesystem::path metrics;
  std::filesystem::path saveWeights;
  int64_t steps = 0;
  int64_t globalBatch = 0;
  int64_t logEvery = 1;
  uint64_t seed = 0;
  bool shuffle = true;
  bool allowUnusedWeights = false;
  int threads = 0;
  double timeoutSeconds = 1800;
  std::string gemm = "onednn";
  /// The exported settings, with what the flags changed.
  std::vector<GroupSettings> groups;

  /// The options; or, after printing help, the version or a mistake, the exit status.
  static std::variant<Options, int> parse(int argc, char **argv, const Manifest &manifest);
};

} // namespace fsdpc
