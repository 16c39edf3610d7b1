#include "runtime/train/Groups.h"

#include "runtime/exec/Rules.h"

namespace fsdpc {
namespace {

constexpr const char *kLr = "lr";

/// Null unless the group has this setting, and as a number that a step may change.
template <typename Group> auto *findInput(Group &group, const std::string &key) {
  const auto found = group.values.find(key);
  return found != group.values.end() ? std::get_if<double>(&found->second) : nullptr;
}

} // namespace

Groups::Groups(std::span<const std::shared_ptr<const Program>> programs)
    : settings_(programs.front()->manifest().settings.groups), parameters_(settings_.size()) {
  for (const ParameterInfo &parameter : programs.front()->manifest().parameters)
    if (parameter.group)
      parameters_[*parameter.group].push_back(parameter.name());
  for (const auto &program : programs)
    for (const RuleInfo &rule : program->manifest().rules)
      for (const auto &[target, output] : rule.assignments)
        for (size_t number = 0; target.kind == Ref::Kind::Setting && number < rule.applications.size(); ++number)
          assigned_.emplace(groupOf(program->manifest(), rule.applications[number], target), target.key);
}

void Groups::resume(const std::vector<SavedGroup> &saved) {
  std::vector<GroupSettings> known;
  for (size_t number = 0; number < saved.size(); ++number)
    std::erase_if(known.emplace_back(saved[number].settings).values,
                  [&](const auto &setting) { return !settings_[number].values.contains(setting.first); });
  try {
    checkSettings(known, settings_);
  } catch (const Error &error) {
    throw AgreedError(error.code(), "the checkpoint's optimizer is not this executable's: ", error.what());
  }
  PresentSettings numbers;
  numbers.setAll(known);
  settings_ = numbers.over(settings_);
}

void Groups::set(const std::string &key, double value) {
  for (GroupSettings &group : settings_)
    if (double *input = findInput(group, key))
      *input = value;
}

void Groups::checkSchedulable() const {
  if (std::ranges::none_of(settings_, [](const GroupSettings &group) { return findInput(group, kLr) != nullptr; }))
    throw Error("--schedule and --warmup-steps scale the setting 'lr', which this model's optimizer does not have");
  if (std::ranges::any_of(assigned_, [](const auto &setting) { return setting.second == kLr; }))
    throw Error("--schedule and --warmup-steps scale the setting 'lr', which this model's optimizer assigns itself");
}

std::vector<GroupSettings> Groups::forStep(double factor) const {
  std::vector<GroupSettings> groups = settings_;
  for (const auto &[group, key] : assigned_)
    groups[group].values.erase(key);
  for (GroupSettings &group : groups)
    if (double *lr = findInput(group, kLr))
      *lr *= factor;
  return groups;
}

std::vector<SavedGroup> Groups::forCheckpoint(const PresentSettings &present) const {
  std::vector<SavedGroup> groups;
  groups.reserve(settings_.size());
  for (size_t number = 0; number < settings_.size(); ++number)
    groups.push_back({settings_[number], parameters_[number]});
  for (const auto &[group, key] : assigned_)
    if (const std::optional<double> value = present.find(group, key))
      groups[group].settings.values[key] = *value;
  return groups;
}

double firstLrOf(const std::vector<GroupSettings> &groups) {
  const double *lr = groups.empty() ? nullptr : findInput(groups.front(), kLr);
  return lr != nullptr ? *lr : 0;
}

} // namespace fsdpc
