#pragma once

// Hyperparameters. They are inputs of a step, so changing one compiles nothing.

#include <nlohmann/json_fwd.hpp>

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

namespace fsdpc {

enum class Algorithm : uint8_t { AdamW, Adam, Sgd, Muon };

/// Such as "adamw".
std::string_view nameOf(Algorithm algorithm);

/// One group's, with the meanings of torch.optim. An algorithm ignores those that it does not have.
struct GroupSettings {
  Algorithm algorithm = Algorithm::AdamW;
  double lr = 0;
  double weightDecay = 0;
  double beta1 = 0;
  double beta2 = 0;
  double eps = 0;
  double momentum = 0;
  double dampening = 0;
  bool nesterov = false;
  int64_t nsSteps = 0;
  double nsA = 0;
  double nsB = 0;
  double nsC = 0;
  std::string adjustLr = "original";

  bool has(double GroupSettings::*setting) const;
  /// Name -> value, for the settings that the algorithm has.
  std::map<std::string, std::string> describe() const;
};

/// What a step does about a large gradient, or one that is not finite.
struct Guard {
  std::optional<double> maxGradNorm;
  bool skipNonfinite = false;

  bool isOn() const { return maxGradNorm || skipNonfinite; }
};

struct StepSettings {
  std::vector<GroupSettings> groups;
  Guard guard;

  /// JSON, as `fsdpc_trainer_step` takes it.
  static StepSettings parse(std::string_view text);
};

/// How an executable scales the learning rates. The formulas are those of the `transformers` schedulers.
struct LrSchedule {
  /// "constant", "cosine" or "linear".
  std::string decay = "constant";
  int64_t warmupSteps = 0;
  /// Where the decay ends; without it, where the run does.
  std::optional<int64_t> steps;
  double minRatio = 0;

  /// For the step that follows `completed` others.
  double factorAfter(int64_t completed, int64_t lastStep) const;
};

// nlohmann::json finds these by their names.
void to_json(nlohmann::json &entry, const GroupSettings &group);
void from_json(const nlohmann::json &entry, GroupSettings &group);
void to_json(nlohmann::json &entry, const Guard &guard);
void from_json(const nlohmann::json &entry, Guard &guard);
void from_json(const nlohmann::json &entry, StepSettings &settings);
void to_json(nlohmann::json &entry, const LrSchedule &schedule);
void from_json(const nlohmann::json &entry, LrSchedule &schedule);

} // namespace fsdpc
