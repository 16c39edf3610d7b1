#include "runtime/comm/Job.h"

#include "runtime/support/Error.h"

#include <sched.h>

#include <charconv>
#include <cstdlib>

namespace fsdpc {
namespace {

std::string variable(const char *name) {
  const char *value = std::getenv(name);
  return value != nullptr ? value : "";
}

std::optional<int> parseInteger(const std::string &text) {
  int value = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  return error == std::errc() && end == text.data() + text.size() ? std::optional(value) : std::nullopt;
}

std::optional<int> integerVariable(const char *name) {
  const std::string text = variable(name);
  const std::optional<int> value = parseInteger(text);
  if (!text.empty() && !value)
    throw Error("the variable ", name, " is '", text, "', which is not a whole number");
  return value;
}

} // namespace

std::optional<Job> Job::fromEnvironment() {
  const std::optional<int> rank = integerVariable("RANK");
  const std::optional<int> size = integerVariable("WORLD_SIZE");
  if (!rank && !size)
    return std::nullopt;
  if (!rank || !size || *rank < 0 || *rank >= *size)
    throw Error("RANK='", variable("RANK"), "' and WORLD_SIZE='", variable("WORLD_SIZE"), "' do not describe a rank");
  if (const int local = integerVariable("LOCAL_WORLD_SIZE").value_or(*size); local != *size)
    throw Error("the job has ", *size, " ranks, of which ", local, " are on this host; all ranks must share one host");
  if (*size > 1 && variable("MASTER_PORT").empty())
    throw Error("RANK and WORLD_SIZE are set, but MASTER_PORT, by which the ranks find each other, is not");
  return Job{.rank = *rank,
             .size = *size,
             .name = concat(variable("MASTER_PORT"), "/", variable("TORCHELASTIC_RUN_ID"), "/",
                            variable("TORCHELASTIC_RESTART_COUNT"))};
}

int threadsPerRank(int ranks) {
  if (const int asked = parseInteger(variable("OMP_NUM_THREADS")).value_or(0); asked > 0)
    return asked;
  cpu_set_t cores;
  return ::sched_getaffinity(0, sizeof(cores), &cores) == 0 ? std::max(1, CPU_COUNT(&cores) / ranks) : 1;
}

} // namespace fsdpc
