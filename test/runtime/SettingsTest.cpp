#include "runtime/state/Settings.h"
#include "test/runtime/Helpers.h"

namespace fsdpc {
namespace {

TEST(StepSettings, ReadsEachAlgorithmsOwn) {
  const StepSettings settings = StepSettings::parse(R"({"max_grad_norm": 2, "groups": [
      {"algorithm": "sgd", "lr": 0.5, "weight_decay": 0, "momentum": 0.9, "dampening": 0, "nesterov": true}]})");
  ASSERT_EQ(settings.groups.size(), 1);
  EXPECT_TRUE(settings.groups[0].nesterov);
  EXPECT_TRUE(settings.groups[0].has(&GroupSettings::momentum));
  EXPECT_FALSE(settings.groups[0].has(&GroupSettings::beta1));
  EXPECT_EQ(settings.groups[0].describe().at("lr"), "0.5");
  EXPECT_EQ(settings.guard.maxGradNorm, 2);
  EXPECT_FALSE(settings.guard.skipNonfinite);
}

TEST(StepSettings, NamesAnUnknownAlgorithm) {
  EXPECT_THAT([] { StepSettings::parse(R"({"groups": [{"algorithm": "lion"}]})"); },
              failsWith<Error>("'lion' is no known optimizer"));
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
