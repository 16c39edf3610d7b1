#include "planner/Machine.h"
#include "planner/Pins.h"
#include "planner/Sizes.h"

#include <gmock/gmock.h>

namespace fsdpc::planner {
namespace {

using testing::HasSubstr;

template <typename Value> std::string errorOf(llvm::Expected<Value> result) { return toString(result.takeError()); }

TEST(Sizes, AreReadAsPeopleTypeThem) {
  const std::vector<std::pair<const char *, int64_t>> sizes = {{"6GiB", 6LL << 30}, {"6 GB", 6'000'000'000},
                                                               {"6g", 6LL << 30},   {" 6Gi ", 6LL << 30},
                                                               {"1.5m", 3 << 19},   {"512 kb", 512'000},
                                                               {".5T", 1LL << 39},  {"1000", 1000},
                                                               {"7B", 7},           {"0", 0}};
  for (const auto &[text, bytes] : sizes)
    EXPECT_EQ(llvm::cantFail(parseBytes(text, "")), bytes) << text;
  for (const char *text : {"", "GiB", "-1", "6 gigs", "6,5g", "1e9", "nan", "6 G B", "6ib", "1..2"})
    EXPECT_THAT(errorOf(parseBytes(text, "the size")), HasSubstr("the size '" + std::string(text) + "' is not a size"));
  EXPECT_THAT(errorOf(parseBytes("9999999999T", "it")), HasSubstr("too large"));
}

TEST(Sizes, AreShownNoSmallerThanTheyAre) {
  for (int64_t bytes = 1; bytes < int64_t{1} << 45; bytes = (bytes * 3) + 1)
    EXPECT_GE(llvm::cantFail(parseBytes(formatBytes(bytes), "")), bytes);
  EXPECT_EQ(formatBytes((6LL << 30) + 1), "6.01 GiB");
}

TEST(Machine, NamesWhatIsWrongWithADescription) {
  const auto errorWith = [](const char *key, const llvm::json::Value &value) {
    llvm::json::Value description = llvm::cantFail(Machine::load("h100", true)).description;
    (*description.getAsObject())[key] = value;
    if (value == nullptr)
      description.getAsObject()->erase(key);
    std::string text;
    llvm::raw_string_ostream(text) << description;
    return errorOf(Machine::parse(text, "m.json"));
  };
  EXPECT_EQ(errorWith("name", "mine"), "");
  EXPECT_THAT(errorWith("memory", nullptr), HasSubstr("m.json is not valid: 'memory' is missing"));
  EXPECT_THAT(errorWith("memory", "lots"), HasSubstr("'memory' must be a size"));
  EXPECT_THAT(errorWith("stream_bytes_per_second", 0), HasSubstr("'stream_bytes_per_second' must be a number from 1"));
  EXPECT_THAT(errorWith("ranks_per_host", 1.5), HasSubstr("'ranks_per_host' must be a whole number"));
  EXPECT_THAT(errorWith("target", "tpu"), HasSubstr("'target' must be cpu or cuda"));
  EXPECT_THAT(errorWith("inside_host", 3), HasSubstr("'inside_host' must be an object"));
  EXPECT_THAT(errorWith("product_flops", llvm::json::Object{{"fp32", 1}}),
              HasSubstr("'product_flops.bf16' is missing"));
  EXPECT_THAT(errorWith("memmory", 1), HasSubstr("'memmory' is not a field"));
  EXPECT_THAT(errorWith("version", 3), HasSubstr("has version 3, but this release reads up to 2"));
  EXPECT_THAT(errorOf(Machine::parse("{", "m.json")), HasSubstr("m.json is not JSON"));
  EXPECT_THAT(errorOf(Machine::parse("[]", "m.json")), HasSubstr("'version' is missing"));
  EXPECT_THAT(errorOf(Machine::parse(std::string(1 << 20, '['), "m.json")), HasSubstr("nests more than 32 deep"));
  EXPECT_THAT(errorOf(Machine::load("h1000", true)), HasSubstr("'h1000' is not cpu, a100, h100, rtx4090 or local"));
}

TEST(Pin, NamesWhatIsWrongWithIt) {
  EXPECT_EQ(llvm::cantFail(Pin::parse("a:b.*:prefetch=3")).pattern, "a:b.*");
  EXPECT_THAT(errorOf(Pin::parse("h.*")), HasSubstr("':CHOICE=VALUE'"));
  EXPECT_THAT(errorOf(Pin::parse("h.*:gathered=always")), HasSubstr("gathered must be one of pass, backward, step"));
  EXPECT_THAT(errorOf(Pin::parse("h.*:prefetch=300")), HasSubstr("from 0 to 100"));
  EXPECT_THAT(errorOf(Pin::parse("h.[:lag=1")), HasSubstr("the pattern is not valid"));
}

} // namespace
} // namespace fsdpc::planner
