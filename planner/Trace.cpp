#include "planner/Report.h"

#include "llvm/Support/MemoryBuffer.h"

#include <map>

using namespace llvm;

namespace fsdpc::planner {
namespace {

/// The streams' names, indexed by a trace's thread numbers.
constexpr std::array<StringLiteral, 3> kStreams = {"compute", "gather", "reduce"};

struct TracedStep {
  std::vector<const json::Object *> events;
  /// Both times are in microseconds.
  double begin = HUGE_VAL;
  double end = -HUGE_VAL;
};

std::map<int64_t, TracedStep> findSteps(const json::Array &events) {
  std::map<int64_t, TracedStep> steps;
  for (const json::Value &value : events) {
    const json::Object *event = value.getAsObject();
    const json::Object *arguments = event != nullptr ? event->getObject("args") : nullptr;
    if (arguments == nullptr || event->getString("ph") != "X" || event->getInteger("pid") != 0)
      continue;
    const std::optional<double> begin = event->getNumber("ts");
    const std::optional<double> length = event->getNumber("dur");
    const int64_t stream = event->getInteger("tid").value_or(-1);
    if (!begin || !length || !std::isfinite(*begin + *length) || *length < 0 || stream < 0 ||
        stream >= std::ssize(kStreams))
      continue;
    TracedStep &step = steps[arguments->getInteger("step").value_or(0)];
    step.events.push_back(event);
    step.begin = std::min(step.begin, *begin);
    step.end = std::max(step.end, *begin + *length);
  }
  return steps;
}

} // namespace

Expected<json::Object> readTrace(StringRef path) {
  const auto file = MemoryBuffer::getFile(path);
  if (!file)
    return createFileError(path, file.getError());
  Expected<json::Value> root = parseJson((*file)->getBuffer());
  if (!root)
    return createStringError("the trace " + path + " is not JSON: " + toString(root.takeError()));
  const json::Array *events = root->getAsObject() != nullptr ? root->getAsObject()->getArray("traceEvents") : nullptr;
  std::vector<TracedStep> steps;
  if (events != nullptr)
    for (auto &[number, step] : findSteps(*events))
      steps.push_back(std::move(step));
  if (steps.empty())
    return createStringError("the trace " + path + " has no step of rank 0; pass what --trace or save_trace wrote");
  std::ranges::sort(steps, {}, [](const TracedStep &step) { return step.end - step.begin; });
  const TracedStep &step = steps[(steps.size() - 1) / 2];

  json::Array spans;
  for (const json::Object *event : step.events) {
    const double begin = event->getNumber("ts").value_or(0) - step.begin;
    spans.push_back(json::Object{{"stream", kStreams[event->getInteger("tid").value_or(0)]},
                                 {"name", event->getString("name").value_or("").str()},
                                 {"where", event->getObject("args")->getString("module").value_or("").str()},
                                 {"begin", begin / 1e6},
                                 {"end", (begin + event->getNumber("dur").value_or(0)) / 1e6}});
  }
  return json::Object{{"step_seconds", (step.end - step.begin) / 1e6}, {"spans", std::move(spans)}};
}

} // namespace fsdpc::planner
