#include "runtime/exec/Rules.h"

#include "runtime/support/Error.h"

namespace fsdpc {
namespace {

constexpr size_t kGuardNumbers = 2;

} // namespace

size_t groupOf(const Manifest &manifest, std::span<const size_t> members, const Ref &setting) {
  if (setting.group)
    return *setting.group;
  if (setting.member >= members.size() || !manifest.parameters[members[setting.member]].group)
    throw Error("a rule uses the setting '", setting.key, "' of no group");
  return *manifest.parameters[members[setting.member]].group;
}

Rules::Rules(const Program &program, State &state) : manifest_(program.manifest()), state_(state) {
  for (const StateInfo &info : manifest_.states)
    states_.push_back(state.declared().declare(info));
  SettingNumbers known;
  size_t count = kGuardNumbers;
  for (size_t number = 0; number < manifest_.rules.size(); ++number) {
    const RuleInfo &rule = manifest_.rules[number];
    inputs_.resize(std::max(inputs_.size(), rule.inputs.size()));
    for (const std::vector<size_t> &members : rule.applications) {
      Application application{&rule, &program.rule(number), members, count};
      // Generated CUDA kernels rely on addresses that are multiples of 16.
      count += rule.outputCount + (rule.outputCount % 2);
      for (const Ref &input : rule.inputs)
        application.inputs.push_back(resolve(application, input, known));
      for (const Assignment &assignment : rule.assignments)
        application.targets.push_back(resolve(application, assignment.target, known));
      for (const Ref &ref : rule.touched)
        application.touched.push_back(stateOf(application, ref));
      for (const Ref &ref : rule.set)
        application.set.push_back(stateOf(application, ref));
      applications_.push_back(std::move(application));
    }
  }
  numbers_.resize(count);
  applies_.resize(applications_.size());
}

size_t Rules::stateOf(const Application &application, const Ref &ref) const {
  const size_t parameter = application.members[ref.member];
  const auto found = state_.declared().of(parameter).find(ref.key);
  if (found == state_.declared().of(parameter).end())
    throw Error("a rule uses '", ref.key, "' of '", manifest_.parameters[parameter].name(), "', which is not declared");
  return found->second;
}

size_t Rules::resolve(const Application &application, const Ref &ref, SettingNumbers &known) {
  if (ref.kind != Ref::Kind::Setting)
    return stateOf(application, ref);
  const size_t group = groupOf(manifest_, application.members, ref);
  const auto [entry, isNew] = known.try_emplace({group, ref.key}, settings_.size());
  if (isNew) {
    const std::map<std::string, Setting> &values = manifest_.settings.groups.at(group).values;
    const auto value = values.find(ref.key);
    if (value == values.end() || !std::holds_alternative<double>(value->second))
      throw Error("a rule uses the number '", ref.key, "', which optimizer group ", group, " does not have");
    settings_.push_back({group, ref.key, std::get<double>(value->second)});
  }
  return entry->second;
}

std::vector<double> Rules::settingsOf(const StepSettings &settings) const {
  std::vector<double> values;
  values.reserve(settings_.size());
  for (const auto &[group, key, compiled] : settings_) {
    const std::map<std::string, Setting> &given = settings.groups[group].values;
    const auto found = given.find(key);
    values.push_back(
        (found != given.end() ? numberIn(found->second) : state_.settings.find(group, key)).value_or(compiled));
  }
  return values;
}

bool Rules::run(const Application &application, std::span<const double> settings) {
  const RuleInfo &rule = *application.rule;
  for (size_t index = 0; index < rule.inputs.size(); ++index) {
    const size_t source = application.inputs[index];
    if (rule.inputs[index].kind == Ref::Kind::Setting)
      inputs_[index] = settings[source];
    else if (rule.inputs[index].kind == Ref::Kind::Presence)
      inputs_[index] = state_.declared()[source].isPresent ? 1 : 0;
    else
      inputs_[index] = state_.declared()[source].value;
  }
  double *outputs = numbers_.data() + application.firstNumber;
  application.function(inputs_.data(), outputs);
  if (rule.condition && outputs[*rule.condition] == 0)
    return false;
  for (const auto &[output, message] : rule.requirements)
    if (outputs[output] == 0)
      throw AgreedError(FSDPC_CODE_UNMET_REQUIREMENT, "the optimizer refuses to update",
                        application.members.empty()
                            ? ""
                            : concat(" '", manifest_.parameters[application.members.front()].name(), "'"),
                        ": ", message);
  return true;
}

void Rules::evaluate(const StepSettings &settings, const std::set<size_t> &unused) {
  numbers_[0] = settings.guard.maxGradNorm.value_or(0);
  numbers_[1] = settings.guard.skipNonfinite ? 1 : 0;
  const std::vector<double> values = settingsOf(settings);
  std::vector<std::optional<double>> assigned(settings_.size());
  touched_.clear();
  changes_.states.clear();
  changes_.settings.clear();
  changes_.updated.clear();
  for (size_t number = 0; number < manifest_.parameters.size(); ++number)
    if (manifest_.parameters[number].trained && !unused.contains(number))
      changes_.updated.push_back(number);
  for (size_t number = 0; number < applications_.size(); ++number) {
    const Application &application = applications_[number];
    const auto skipped = std::ranges::find_if(application.members, [&](size_t each) { return unused.contains(each); });
    if (skipped != application.members.end() && application.members.size() > 1)
      throw AgreedError("the step has not used '", manifest_.parameters[*skipped].name(),
                        "', but the optimizer's update ties it to other parameters, and was traced with its gradient");
    applies_[number] = skipped == application.members.end() && run(application, values);
    if (!applies_[number])
      continue;
    touched_.insert(touched_.end(), application.touched.begin(), application.touched.end());
    for (const size_t state : application.set)
      changes_.states.emplace_back(state, 0);
    for (size_t index = 0; index < application.targets.size(); ++index) {
      const auto &[target, output] = application.rule->assignments[index];
      const double value = numbers_[application.firstNumber + output];
      if (target.kind == Ref::Kind::Setting)
        assigned[application.targets[index]] = value;
      else
        changes_.states.emplace_back(application.targets[index], value);
    }
  }
  for (size_t number = 0; number < settings_.size(); ++number)
    if (assigned[number])
      changes_.settings.push_back({settings_[number].group, settings_[number].key, *assigned[number]});
}

} // namespace fsdpc
