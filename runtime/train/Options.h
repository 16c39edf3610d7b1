#pragma once

#include "runtime/comm/Backend.h"
#include "runtime/state/Manifest.h"

#include <filesystem>

namespace fsdpc {

/// A training executable's command line.
struct Options {
  /// Later ones replace what earlier ones hold.
  std::vector<std::filesystem::path> weights;
  /// By the frozen model's name, for those that are not in `weights`.
  std::map<std::string, std::filesystem::path> frozenWeights;
  /// Shared libraries that define operators.
  std::vector<std::string> libraries;
  std::filesystem::path data;
  std::filesystem::path validationData;
  std::filesystem::path metrics;
  std::filesystem::path saveWeights;
  std::filesystem::path checkpointFolder;
  std::filesystem::path trace;
  /// Empty for the one that the program was compiled for.
  std::filesystem::path offloadFolder;
  bool showsProfile = false;
  int64_t steps = 0;
  /// 0 saves only at the end, and keeps all.
  int64_t checkpointEvery = 0;
  int64_t checkpointKeep = 0;
  /// 0 validates only at the end, and on all samples.
  int64_t validateEvery = 0;
  int64_t validationSamples = 0;
  int64_t logEvery = 1;
  /// Of tokens without a header; with 0, the file must show it.
  int64_t tokenBits = 0;
  bool allowUnusedWeights = false;
  bool allowOtherData = false;
  bool allowOtherWeights = false;
  bool overwrites = false;
  int threads = 0;
  double timeoutSeconds = 1800;
  DeviceRequest device;

  // What a flag gives here replaces what was exported, or saved in the checkpoint that the run resumes from.
  std::optional<int64_t> globalBatch;
  std::optional<uint64_t> seed;
  std::optional<bool> shuffle;
  /// By key, for all groups that have it.
  std::map<std::string, double> settings;
  /// 0 turns clipping off.
  std::optional<double> maxGradNorm;
  std::optional<bool> skipNonfinite;
  std::optional<std::string> decay;
  std::optional<int64_t> warmupSteps;
  std::optional<int64_t> scheduleSteps;
  std::optional<double> minLrRatio;

  /// The options; or, after printing help, the version or a mistake, the exit status.
  static std::variant<Options, int> parse(int argc, char **argv, const Manifest &manifest);
};

} // namespace fsdpc
