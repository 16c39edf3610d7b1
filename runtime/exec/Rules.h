#pragma once

#include "runtime/state/State.h"

#include <set>

namespace fsdpc {

/// The host's side of a program's update rules. Names are resolved once, so a step does only arithmetic for each
/// parameter.
class Rules {
public:
  /// One rule on its member parameters.
  struct Application {
    const RuleInfo *rule;
    fsdpc_rule *function;
    std::span<const size_t> members;
    /// Where its outputs start in `numbers`.
    size_t firstNumber;
    /// For each of the rule's inputs and assignments: the number of the declared state, or of the setting.
    std::vector<size_t> inputs = {};
    std::vector<size_t> targets = {};
    /// Numbers of declared state.
    std::vector<size_t> touched = {};
    std::vector<size_t> set = {};
  };

  /// Declares the program's state.
  Rules(const Program &program, State &state);

  /// For each of the manifest's states, its number among the declared.
  const std::vector<size_t> &states() const { return states_; }
  const std::vector<Application> &applications() const { return applications_; }
  size_t stateOf(const Application &application, const Ref &ref) const;

  /// Runs the rules on the present state, for a step whose settings have been checked. An unmet requirement is an
  /// `AgreedError`, since all ranks have the same inputs. No rule applies to a parameter that is `unused`.
  void evaluate(const StepSettings &settings, const std::set<size_t> &unused = {});

  // The results of the last evaluation.
  /// The guard's two numbers, and then the outputs of each application.
  std::span<const double> numbers() const { return numbers_; }
  const std::vector<bool> &applies() const { return applies_; }
  /// The device state that the step reads or writes.
  const std::vector<size_t> &touched() const { return touched_; }
  const StepChanges &changes() const { return changes_; }

private:
  struct SettingSlot {
    size_t group;
    std::string key;
    double compiled;
  };
  using SettingNumbers = std::map<std::pair<size_t, std::string>, size_t>;
  size_t resolve(const Application &application, const Ref &ref, SettingNumbers &known);
  std::vector<double> settingsOf(const StepSettings &settings) const;
  /// Returns whether the application applies.
  bool run(const Application &application, std::span<const double> settings);

  const Manifest &manifest_;
  State &state_;
  std::vector<size_t> states_;
  std::vector<Application> applications_;
  std::vector<SettingSlot> settings_;
  std::vector<double> inputs_;
  std::vector<double> numbers_;
  std::vector<bool> applies_;
  std::vector<size_t> touched_;
  StepChanges changes_;
};

/// The group of a setting that an application reads or assigns.
size_t groupOf(const Manifest &manifest, std::span<const size_t> members, const Ref &setting);

} // namespace fsdpc
