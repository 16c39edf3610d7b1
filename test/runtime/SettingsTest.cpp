#include "runtime/state/Settings.h"
#include "test/runtime/Helpers.h"

namespace fsdpc {
namespace {

std::vector<GroupSettings> groupsOf(const std::string &groups) {
  return parseSettings(concat(R"({"groups": [)", groups, "]}")).groups;
}

const char *const kCompiled =
    R"({"algorithm": "own", "rate": 0.5, "limit": {"real": "-inf"}, "rounds": 5, "fast": true})";

TEST(StepSettings, HoldAnyOptimizersValues) {
  const StepSettings settings = parseSettings(concat(R"({"max_grad_norm": 2, "groups": [)", kCompiled, "]}"));
  const GroupSettings expected{"own", {{"rate", 0.5}, {"limit", -HUGE_VAL}, {"rounds", int64_t{5}}, {"fast", true}}};
  EXPECT_THAT(settings.groups, testing::ElementsAre(expected));
  EXPECT_EQ(settings.guard.maxGradNorm, 2);
  EXPECT_FALSE(settings.guard.skipNonfinite);
  EXPECT_EQ(parseSettings(concat(R"({"groups": )", formatSettings(settings.groups), "}")).groups, settings.groups);
  EXPECT_THAT([] { groupsOf(R"({"rate": [1, 2]})"); }, failsWith("fsdpc/trainer.h"));
}

TEST(StepSettings, MayChangeInputsButNotOptions) {
  const auto check = [](const char *given) { return [=] { checkSettings(groupsOf(given), groupsOf(kCompiled)); }; };
  EXPECT_NO_THROW(check(R"({"rate": 1, "rounds": 5.0, "fast": true})")());
  EXPECT_THAT(check(""), failsWith("has 1 optimizer groups, but the step has settings for 0"));
  EXPECT_THAT(check(R"({"algorithm": "other"})"), failsWith("is of own, but the step has settings for other"));
  EXPECT_THAT(check(R"({"rat": 1})"), failsWith("has no setting 'rat'"));
  EXPECT_THAT(check(R"({"rate": "high"})"), failsWith("'rate' of optimizer group 0 must be a number"));
  EXPECT_THAT(check(R"({"rounds": 6})"), failsWith("compiled for rounds=5, not 6"));
  EXPECT_THAT(check(R"({"fast": false})"),
              testing::Throws<Error>(testing::Property(&Error::code, FSDPC_CODE_OTHER_OPTION)));
}

TEST(PresentSettings, ReplaceOnlyAProgramsInputs) {
  PresentSettings present;
  present.setAll(groupsOf(R"({"rate": 2, "rounds": 7, "other": 1})"));
  std::vector<GroupSettings> expected = groupsOf(kCompiled);
  expected[0].values["rate"] = 2.0;
  EXPECT_EQ(present.over(groupsOf(kCompiled)), expected);
}

TEST(LrSchedule, WarmsUpDecaysAndStaysAtItsFloor) {
  const LrSchedule schedule{"cosine", 4, 12, 0.1};
  EXPECT_EQ(schedule.factorAfter(0, 100), 0);
  EXPECT_EQ(schedule.factorAfter(1, 100), 0.25);
  EXPECT_EQ(schedule.factorAfter(4, 100), 1);
  EXPECT_NEAR(schedule.factorAfter(8, 100), 0.55, 1e-12);
  EXPECT_NEAR(schedule.factorAfter(50, 100), 0.1, 1e-12);
  EXPECT_EQ((LrSchedule{"linear", 0, std::nullopt, 0}.factorAfter(3, 4)), 0.25);
  EXPECT_EQ((LrSchedule{"constant", 2, std::nullopt, 0}.factorAfter(3, 4)), 1);
}

} // namespace
} // namespace fsdpc
