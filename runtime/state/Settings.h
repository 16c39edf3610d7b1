#pragma once

// How the settings of a step, those that earlier steps have left and those of the program come together.

#include "runtime/state/Manifest.h"

namespace fsdpc {

/// The value of an integer or a float.
std::optional<double> numberIn(const Setting &setting);

/// Throws unless `given` is for a program's groups: the same optimizers and options, and numbers for its inputs.
void checkSettings(const std::vector<GroupSettings> &given, const std::vector<GroupSettings> &compiled);

/// The numbers that steps have passed and rules have assigned. They outlive programs.
class PresentSettings {
public:
  std::optional<double> find(size_t group, const std::string &key) const;
  void set(size_t group, const std::string &key, double value);
  /// Takes all numbers of these groups.
  void setAll(const std::vector<GroupSettings> &groups);
  /// A program's groups, with the present values of their inputs.
  std::vector<GroupSettings> over(std::vector<GroupSettings> compiled) const;

private:
  std::vector<std::map<std::string, double>> groups_;
};

/// How an executable scales the learning rates. The formulas are those of the `transformers` schedulers.
struct LrSchedule {
  /// "constant", "cosine" or "linear".
  std::string decay = "constant";
  int64_t warmupSteps = 0;
  /// Where the decay ends; without it, where the run does.
  std::optional<int64_t> steps;
  double minRatio = 0;

  bool isConstant() const { return decay == "constant" && warmupSteps == 0; }
  /// For the step that follows `completed` others.
  double factorAfter(int64_t completed, int64_t lastStep) const;
};

} // namespace fsdpc
