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
  std::filesystem::path checkpointFolder;
  int64_t steps = 0;
  /// 0 saves only at the end, and keeps all.
  int64_t checkpointEvery = 0;
  int64_t checkpointKeep = 0;
  int64_t logEvery = 1;
  bool allowUnusedWeights = false;
  int threads = 0;
  double timeoutSeconds = 1800;
  std::string gemm = "onednn";

  // What a flag gives here replaces what was exported, or saved in the checkpoint that the run resumes from.
  std::optional<int64_t> globalBatch;
  std::optional<uint64_t> seed;
  std::optional<bool> shuffle;
  std::vector<std::pair<double GroupSettings::*, double>> settings;

  /// The options; or, after printing help, the version or a mistake, the exit status.
  static std::variant<Options, int> parse(int argc, char **argv, const Manifest &manifest);
};

} // namespace fsdpc
