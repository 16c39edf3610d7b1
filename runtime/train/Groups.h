#pragma once

#include "runtime/checkpoint/Index.h"
#include "runtime/state/Program.h"

namespace fsdpc {

/// The settings of an executable's optimizer groups: as exported, then as in the checkpoint, then as the flags say.
class Groups {
public:
  explicit Groups(std::span<const std::shared_ptr<const Program>> programs);

  /// Takes the settings that the program has from a checkpoint that fits it. Throws if an option differs.
  void resume(const std::vector<SavedGroup> &saved);
  /// In all groups that have such a number.
  void set(const std::string &key, double value);
  /// Throws unless a schedule has a learning rate to scale.
  void checkSchedulable() const;

  /// All the settings, with the values from before the first step.
  const std::vector<GroupSettings> &initial() const { return settings_; }
  /// Without those that the rules assign, and with the learning rates times `factor`.
  std::vector<GroupSettings> forStep(double factor) const;
  /// With the present values of those that the rules assign.
  std::vector<SavedGroup> forCheckpoint(const PresentSettings &present) const;

private:
  std::vector<GroupSettings> settings_;
  std::vector<std::vector<std::string>> parameters_;
  /// Groups and keys.
  std::set<std::pair<size_t, std::string>> assigned_;
};

/// The learning rate of the first group, or 0.
double firstLrOf(const std::vector<GroupSettings> &groups);

} // namespace fsdpc
