#include "runtime/state/Settings.h"

#include "runtime/support/Error.h"

#include <cmath>
#include <numbers>

namespace fsdpc {

std::optional<double> numberIn(const Setting &setting) {
  if (const auto *integer = std::get_if<int64_t>(&setting))
    return static_cast<double>(*integer);
  const auto *real = std::get_if<double>(&setting);
  return real != nullptr ? std::optional(*real) : std::nullopt;
}

void checkSettings(const std::vector<GroupSettings> &given, const std::vector<GroupSettings> &compiled) {
  if (given.size() != compiled.size())
    throw Error("the program has ", compiled.size(), " optimizer groups, but the step has settings for ", given.size());
  for (size_t number = 0; number < compiled.size(); ++number) {
    if (!given[number].algorithm.empty() && given[number].algorithm != compiled[number].algorithm)
      throw Error("the program's optimizer group ", number, " is of ", compiled[number].algorithm,
                  ", but the step has settings for ", given[number].algorithm);
    for (const auto &[key, value] : given[number].values) {
      const auto own = compiled[number].values.find(key);
      if (own == compiled[number].values.end())
        throw Error("the program's optimizer group ", number, " has no setting '", printable(key), "'");
      const bool isInput = std::holds_alternative<double>(own->second);
      if (isInput && !numberIn(value))
        throw Error("'", key, "' of optimizer group ", number, " must be a number, not ", formatSetting(value));
      if (!isInput && value != own->second && (!numberIn(value) || numberIn(value) != numberIn(own->second)))
        throw Error(FSDPC_CODE_OTHER_OPTION, "the update of optimizer group ", number, " was compiled for ", key, "=",
                    formatSetting(own->second), ", not ", formatSetting(value), "; export the model with that option");
    }
  }
}

std::optional<double> PresentSettings::find(size_t group, const std::string &key) const {
  if (group >= groups_.size())
    return std::nullopt;
  const auto found = groups_[group].find(key);
  return found != groups_[group].end() ? std::optional(found->second) : std::nullopt;
}

void PresentSettings::set(size_t group, const std::string &key, double value) {
  groups_.resize(std::max(groups_.size(), group + 1));
  groups_[group][key] = value;
}

void PresentSettings::setAll(const std::vector<GroupSettings> &groups) {
  for (size_t group = 0; group < groups.size(); ++group)
    for (const auto &[key, value] : groups[group].values)
      if (const std::optional<double> number = numberIn(value))
        set(group, key, *number);
}

std::vector<GroupSettings> PresentSettings::over(std::vector<GroupSettings> compiled) const {
  for (size_t group = 0; group < compiled.size(); ++group)
    for (auto &[key, value] : compiled[group].values)
      if (auto *input = std::get_if<double>(&value))
        *input = find(group, key).value_or(*input);
  return compiled;
}

double LrSchedule::factorAfter(int64_t completed, int64_t lastStep) const {
  if (completed < warmupSteps)
    return static_cast<double>(completed) / static_cast<double>(warmupSteps);
  if (decay == "constant")
    return 1;
  const auto length = static_cast<double>(std::max<int64_t>(steps.value_or(lastStep) - warmupSteps, 1));
  const double progress = std::min(static_cast<double>(completed - warmupSteps) / length, 1.0);
  const double left = decay == "linear" ? 1 - progress : (1 + std::cos(std::numbers::pi * progress)) / 2;
  return minRatio + ((1 - minRatio) * left);
}

} // namespace fsdpc
