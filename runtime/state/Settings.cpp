#include "runtime/state/Settings.h"

#include "runtime/support/Error.h"

#include <nlohmann/json.hpp>

#include <cmath>
#include <numbers>

using nlohmann::json;

namespace fsdpc {
namespace {

// In the order of `Algorithm`.
constexpr std::array<std::string_view, 4> kAlgorithmNames = {"adamw", "adam", "sgd", "muon"};

/// Calls `visit(name, value)` for each setting that the group's algorithm has.
template <typename Group, typename Visit> void forEachSetting(Group &group, Visit visit) {
  visit("lr", group.lr);
  visit("weight_decay", group.weightDecay);
  if (group.algorithm != Algorithm::Sgd)
    visit("eps", group.eps);
  if (group.algorithm == Algorithm::AdamW || group.algorithm == Algorithm::Adam) {
    visit("beta1", group.beta1);
    visit("beta2", group.beta2);
    return;
  }
  visit("momentum", group.momentum);
  visit("nesterov", group.nesterov);
  if (group.algorithm == Algorithm::Sgd) {
    visit("dampening", group.dampening);
    return;
  }
  visit("ns_steps", group.nsSteps);
  visit("ns_a", group.nsA);
  visit("ns_b", group.nsB);
  visit("ns_c", group.nsC);
  visit("adjust_lr_fn", group.adjustLr);
}

template <typename Value> json orNull(const std::optional<Value> &value) { return value ? json(*value) : json(); }

template <typename Value> std::optional<Value> readOptional(const json &entry, const char *key) {
  return entry.value(key, json()).is_null() ? std::nullopt : std::optional(entry.at(key).get<Value>());
}

void requireOneOf(const std::string &value, std::initializer_list<std::string_view> choices, const char *what) {
  if (std::ranges::find(choices, value) == choices.end())
    throw Error("'", value, "' is no known ", what);
}

} // namespace

std::string_view nameOf(Algorithm algorithm) { return kAlgorithmNames.at(static_cast<size_t>(algorithm)); }

bool GroupSettings::has(double GroupSettings::*setting) const {
  bool isFound = false;
  forEachSetting(*this, [&](const char * /*name*/, const auto &value) {
    isFound |= static_cast<const void *>(&value) == &(this->*setting);
  });
  return isFound;
}

std::map<std::string, std::string> GroupSettings::describe() const {
  std::map<std::string, std::string> values;
  forEachSetting(*this, [&](const char *name, const auto &value) { values[name] = json(value).dump(); });
  return values;
}

StepSettings StepSettings::parse(std::string_view text) { return json::parse(text); }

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

void to_json(json &entry, const GroupSettings &group) {
  entry = {{"algorithm", nameOf(group.algorithm)}};
  forEachSetting(group, [&](const char *name, const auto &value) { entry[name] = value; });
}

void from_json(const json &entry, GroupSettings &group) {
  const std::string name = entry.value("algorithm", "adamw");
  const auto *found = std::ranges::find(kAlgorithmNames, name);
  if (found == kAlgorithmNames.end())
    throw Error("'", name, "' is no known optimizer");
  group.algorithm = static_cast<Algorithm>(found - kAlgorithmNames.begin());
  forEachSetting(group, [&](const char *key, auto &value) { entry.at(key).get_to(value); });
  requireOneOf(group.adjustLr, {"original", "match_rms_adamw", "spectral_unclamped"}, "adjust_lr_fn");
}

void to_json(json &entry, const Guard &guard) {
  entry = {{"max_grad_norm", orNull(guard.maxGradNorm)}, {"skip_nonfinite", guard.skipNonfinite}};
}

void from_json(const json &entry, Guard &guard) {
  guard = {readOptional<double>(entry, "max_grad_norm"), entry.value("skip_nonfinite", false)};
}

void from_json(const json &entry, StepSettings &settings) { settings = {entry.at("groups"), entry}; }

void to_json(json &entry, const LrSchedule &schedule) {
  entry = {{"decay", schedule.decay},
           {"warmup_steps", schedule.warmupSteps},
           {"steps", orNull(schedule.steps)},
           {"min_ratio", schedule.minRatio}};
}

void from_json(const json &entry, LrSchedule &schedule) {
  schedule = {entry.at("decay"), entry.at("warmup_steps"), readOptional<int64_t>(entry, "steps"),
              entry.at("min_ratio")};
  requireOneOf(schedule.decay, {"constant", "cosine", "linear"}, "schedule");
}

} // namespace fsdpc
