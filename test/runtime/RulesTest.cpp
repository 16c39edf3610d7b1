#include "runtime/device/cpu/CpuDevice.h"
#include "runtime/exec/Optimizer.h"
#include "schema/Json.h"
#include "test/runtime/Helpers.h"

namespace fsdpc {
namespace {

using testing::ElementsAre;

/// It counts a parameter's steps, applies while the rate is not 0, and requires that to be positive.
void countingRule(const double *inputs, double *outputs) {
  const double rate = inputs[0];
  const double count = inputs[1];
  const double hasAverage = inputs[2];
  std::ranges::copy(std::array{rate / (count + 1), hasAverage, count + 1, rate != 0 ? 1.0 : 0.0, rate > 0 ? 1.0 : 0.0},
                    outputs);
}

void tickingRule(const double *inputs, double *outputs) { outputs[0] = inputs[0] + 1; }

/// Two parameters in groups of their own, and a counter that belongs to the second group.
Manifest twoGroups() {
  Manifest manifest;
  manifest.segments = {{"root", Dtype::Float, 7}};
  manifest.offloading.places.resize(1);
  manifest.parameters = {{{{"a"}, Dtype::Float, {3}}, 0, 0, 0, true}, {{{"b"}, Dtype::Float, {4}}, 0, 3, 1, true}};
  manifest.settings.groups = {{"own", {{"rate", 1.0}}}, {"own", {{"rate", 4.0}, {"ticks", 10.0}}}};
  for (const size_t number : {0, 1}) {
    const ParameterInfo &parameter = manifest.parameters[number];
    manifest.states.push_back({"count", number, Dtype::Long, {}, true, true, {}});
    manifest.states.push_back({"average",
                               number,
                               Dtype::Float,
                               parameter.shape,
                               false,
                               false,
                               {parameter.elements(), 7, parameter.offsetElements}});
  }
  const auto ref = [](Ref::Kind kind, const char *key, std::optional<size_t> group = std::nullopt) {
    return Ref{kind, key, 0, group};
  };
  manifest.rules.resize(2);
  RuleInfo &counting = manifest.rules[0];
  counting.inputs = {ref(Ref::Kind::Setting, "rate"), ref(Ref::Kind::State, "count"),
                     ref(Ref::Kind::Presence, "average")};
  counting.outputCount = 5;
  counting.condition = 3;
  counting.requirements = {{4, "own.py:7: the rate is negative"}};
  counting.assignments = {{ref(Ref::Kind::State, "count"), 2}};
  counting.touched = counting.set = {ref(Ref::Kind::State, "average")};
  counting.applications = {{0}, {1}};
  RuleInfo &ticking = manifest.rules[1];
  ticking.inputs = {ref(Ref::Kind::Setting, "ticks", 1)};
  ticking.outputCount = 1;
  ticking.assignments = {{ticking.inputs[0], 0}};
  ticking.applications = {{}};
  return manifest;
}

class RulesOfTwoGroups : public testing::Test {
protected:
  static StepSettings withFirstRate(double rate) { return {{{"", {{"rate", rate}}}, {}}, {}}; }

  std::vector<double> outputsOf(size_t application, size_t count) const {
    const std::span outputs = rules.numbers().subspan(rules.applications()[application].firstNumber, count);
    return {outputs.begin(), outputs.end()};
  }

  const DeclaredState::Entry &stateOf(size_t parameter, const char *key) const {
    return state.declared()[state.declared().of(parameter).at(key)];
  }

  const std::string text = printJson(twoGroups());
  const std::array<fsdpc_rule *, 2> functions = {countingRule, tickingRule};
  const fsdpc_program descriptor = {FSDPC_ABI_VERSION, text.c_str(), nullptr,          nullptr, nullptr,
                                    nullptr,           nullptr,      functions.data(), nullptr};
  const Program program{descriptor};
  CpuDevice device{"aten"};
  State state{program, device, 0, ""};
  Rules rules{program, state};
};

TEST_F(RulesOfTwoGroups, SurviveTheManifestsJson) {
  EXPECT_EQ(printJson(program.manifest()), text);
  EXPECT_EQ(program.manifest().states, twoGroups().states);
}

TEST_F(RulesOfTwoGroups, SeeTheValuesOfTheLastCommittedStep) {
  StepSettings settings = withFirstRate(6);
  settings.guard = {0.5, true};
  // The first evaluation stands for a step that is skipped.
  for (int attempt = 0; attempt < 2; ++attempt) {
    rules.evaluate(settings);
    EXPECT_THAT(outputsOf(0, 3), ElementsAre(6, 0, 1));
    EXPECT_THAT(outputsOf(1, 3), ElementsAre(4, 0, 1));
    EXPECT_THAT(outputsOf(2, 1), ElementsAre(11));
  }
  EXPECT_EQ(rules.numbers()[0], 0.5);
  EXPECT_EQ(rules.numbers()[1], 1);
  EXPECT_EQ(rules.applications()[1].firstNumber % 2, 0);
  state.commit(rules.changes());
  rules.evaluate(settings);
  EXPECT_THAT(outputsOf(0, 3), ElementsAre(3, 1, 2));
  EXPECT_THAT(outputsOf(2, 1), ElementsAre(12));
  EXPECT_EQ(state.settings.find(1, "ticks"), 11);
  EXPECT_THAT(state.updates, ElementsAre(1, 1));
}

TEST_F(RulesOfTwoGroups, TouchNothingWhereTheyDoNotApply) {
  rules.evaluate(withFirstRate(0));
  EXPECT_THAT(rules.applies(), ElementsAre(false, true, true));
  EXPECT_THAT(rules.touched(), ElementsAre(state.declared().of(1).at("average")));
  state.commit(rules.changes());
  EXPECT_FALSE(stateOf(0, "count").isPresent || stateOf(0, "average").isPresent);
  EXPECT_TRUE(stateOf(1, "average").isPresent);
  EXPECT_EQ(stateOf(1, "count").value, 1);
}

TEST_F(RulesOfTwoGroups, RefuseAStepThatFailsARequirement) {
  const auto evaluate = [&] { rules.evaluate(withFirstRate(-1)); };
  EXPECT_THAT(evaluate, failsWith<AgreedError>("'a': own.py:7: the rate is negative"));
  EXPECT_THAT(evaluate, testing::Throws<Error>(testing::Property(&Error::code, FSDPC_CODE_UNMET_REQUIREMENT)));
}

TEST(PlannedBytes, CountOnlyTheStateOfRulesThatAlwaysApply) {
  Manifest manifest = twoGroups();
  EXPECT_EQ(plannedBytes(manifest), 2 * 7 * 4);
  manifest.rules[0].condition.reset();
  EXPECT_EQ(plannedBytes(manifest), 3 * 7 * 4);
}

} // namespace
} // namespace fsdpc
