#pragma once

// Hyperparameters. They are inputs of a step, so changing one compiles nothing.

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <variant>
#include <vector>

namespace fsdpc::schema {

/// In a manifest, a `double` is an input of the rules. Any other value is an option that the rules were traced for.
using Setting = std::variant<std::monostate, bool, int64_t, double, std::string>;

/// One parameter group's.
struct GroupSettings {
  /// The optimizer's name.
  std::string algorithm;
  std::map<std::string, Setting> values;

  bool operator==(const GroupSettings &) const = default;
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
};

} // namespace fsdpc::schema
