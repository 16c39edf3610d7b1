#include "planner/Report.h"

using namespace llvm;

namespace fsdpc::planner {
namespace {

using Kind = Schedule::Step::Kind;

constexpr StringLiteral kPage =
#include "planner/Report.html.inc"
    ;

std::string text(StringRef bytes) { return json::isUTF8(bytes) ? bytes.str() : json::fixUTF8(bytes); }

/// Rounds to the nanosecond, which keeps the file short.
double rounded(double seconds) { return std::round(seconds * 1e9) / 1e9; }

json::Object span(StringRef stream, StringRef kind, StringRef name, StringRef where, Interval interval) {
  return json::Object{{"stream", stream},
                      {"kind", kind},
                      {"name", text(name)},
                      {"where", text(where)},
                      {"begin", rounded(interval.begin)},
                      {"end", rounded(interval.end)}};
}

StringRef kindOf(const Work &work) {
  constexpr std::array<StringLiteral, 4> kNames = {"streaming", "product", "attention", "update"};
  return kNames[static_cast<size_t>(work.kind)];
}

std::string segmentsOf(const Summary &summary, const Schedule::Collective &collective) {
  if (collective.isMove())
    return find_if(summary.graph.calls, [&](const Call &call) { return is_contained(call.makes, collective.tensor); })
        ->module;
  const std::span<const int> segments = summary.schedule.segmentsOf(collective);
  const std::string &first = summary.graph.segments[segments.front()].name;
  return segments.size() == 1 ? first : first + " and " + std::to_string(segments.size() - 1) + " more";
}

json::Array describeSpans(const Summary &summary, MicroBatch microBatch, const Timeline &timeline) {
  const auto &[graph, schedule] = std::tie(summary.graph, summary.schedule);
  const auto nameOf = [&](const Schedule::Collective &collective) -> std::string {
    if (collective.isMove())
      return std::string(collective.isGather ? "copy from the " : "copy to the ") + kTierNames[collective.tier];
    if (collective.isGather)
      return "all-gather";
    if (collective.isOnce && !microBatch.isLast)
      return "adding up gradients";
    return graph.updatesEarly ? "reduce-scatter and update" : "reduce-scatter";
  };
  json::Array spans;
  for (const auto [step, interval] : zip_equal(schedule.steps, timeline.steps)) {
    if (interval.end == interval.begin)
      continue;
    if (step.kind == Kind::Wait) {
      const Schedule::Collective &collective = schedule.collectives[step.index];
      spans.push_back(
          span("compute", "wait", "waiting for: " + nameOf(collective), segmentsOf(summary, collective), interval));
      continue;
    }
    const Call &call = graph.calls[step.index];
    json::Object entry =
        span("compute", call.shuffles() ? "wait" : kindOf(call.work), call.name, call.module, interval);
    const char *pass = step.index < graph.backwardStart ? "forward" : "backward";
    entry["pass"] = step.kind == Kind::Repeat || call.isRepeat ? "repeat" : pass;
    spans.push_back(std::move(entry));
  }
  for (const auto [collective, interval] : zip_equal(schedule.collectives, timeline.collectives)) {
    const StringRef stream = collective.isGather ? "gather" : "reduce";
    if (interval.end > interval.begin)
      spans.push_back(span(stream, stream, nameOf(collective), segmentsOf(summary, collective), interval));
  }
  return spans;
}

json::Array describeMicroBatches(const Summary &summary) {
  Arena arena(summary.graph);
  arena.follow(summary.schedule);
  const std::vector<BytesByContent> live = arena.liveBytesByContent();
  json::Array microBatches;
  for (const auto &[microBatch, timeline] : summary.timelines) {
    json::Array memory;
    for (size_t at = 0; at < timeline.steps.size(); ++at)
      if (at == 0 || live[at] != live[at - 1])
        memory.push_back(json::Array{rounded(timeline.steps[at].begin), live[at][kGatheredWeights],
                                     live[at][kWholeGradients], live[at][kActivations]});
    microBatches.push_back(json::Object{{"count", microBatch.count},
                                        {"seconds", timeline.steps.empty() ? 0 : timeline.steps.back().end},
                                        {"spans", describeSpans(summary, microBatch, timeline)},
                                        {"arena", std::move(memory)}});
  }
  return microBatches;
}

json::Array describeEnding(const Summary &summary) {
  const Costs costs(summary.graph, summary.machine);
  json::Array spans;
  Interval interval;
  for (const Ending &ending : summary.graph.endings) {
    interval = {interval.end, interval.end + costs.secondsOf(ending)};
    spans.push_back(
        span("compute", ending.kind == Ending::Kind::Compute ? "update" : "wait", ending.name, "", interval));
  }
  if (const double seconds = Simulator(summary.graph, summary.machine).offloadedEndingSeconds(summary.schedule);
      seconds > 0)
    spans.push_back(span("compute", "wait", "offloaded state", "", {interval.end, interval.end + seconds}));
  return spans;
}

json::Array describeSegments(const Summary &summary) {
  json::Array segments;
  for (const auto [segment, choices] : zip_equal(summary.graph.segments, summary.choices)) {
    json::Array parameters;
    int64_t padding = segment.elements;
    for (const Segment::Parameter &parameter : segment.parameters) {
      padding -= parameter.elements;
      parameters.push_back(json::Object{{"name", text(parameter.names.front())},
                                        {"shape", json::Array(parameter.shape)},
                                        {"offset", parameter.offsetElements},
                                        {"elements", parameter.elements}});
    }
    segments.push_back(json::Object{{"name", text(segment.name)},
                                    {"elements", segment.elements},
                                    {"element_bytes", segment.elementBytes},
                                    {"slabs", segment.slabs},
                                    {"slab_stride", segment.slabStride},
                                    {"padding_elements", padding},
                                    {"gathered", choices.gathered},
                                    {"reduce", choices.reduce},
                                    {"weights", choices.tiers[kWeights]},
                                    {"gradients", choices.tiers[kGradient]},
                                    {"optimizer", choices.tiers[kOptimizerState]},
                                    {"update", choices.update},
                                    {"parameters", std::move(parameters)}});
  }
  return segments;
}

template <typename Number> json::Object objectOf(const std::vector<std::pair<std::string, Number>> &parts) {
  json::Object object;
  for (const auto &[name, number] : parts)
    object[name] = number;
  return object;
}

} // namespace

json::Object describe(const Summary &summary) {
  const Graph &graph = summary.graph;
  const auto orNull = [](int64_t number) { return number > 0 ? json::Value(number) : nullptr; };
  return json::Object{
      {"format", "fsdpc-plan"},
      {"version", kPlanVersion},
      {"model", text(summary.model)},
      {"precision", summary.precision},
      {"machine", summary.machine.description},
      {"world_size", graph.ranks},
      {"shards", graph.shards},
      {"mesh", summary.mesh},
      {"alternatives", summary.alternatives},
      {"micro_batches", graph.microBatches},
      {"all_gathers", summary.gathers},
      {"reduce_scatters", summary.reductions},
      {"repeated_calls", summary.repeatedCalls},
      {"memory", json::Object{{"peak_bytes", summary.peakBytes},
                              {"arena_bytes", summary.peakBytes - summary.offloaded.footprint.besideArena()},
                              {"fits_machine", summary.peakBytes <= summary.machine.memoryBytes},
                              {"budget_bytes", orNull(summary.budgetBytes)},
                              {"smallest_budget_bytes", orNull(summary.smallestBudgetBytes)},
                              {"parts", objectOf(summary.peakParts)}}},
      {"offloaded", json::Object{{"host", objectOf(summary.offloadedParts[kHost])},
                                 {"disk", objectOf(summary.offloadedParts[kDisk])}}},
      {"segments", describeSegments(summary)},
      {"simulated", json::Object{{"step_seconds", summary.stepSeconds},
                                 {"tokens_per_second",
                                  summary.tokensPerMicroBatch > 0 ? json::Value(summary.tokensPerSecond()) : nullptr},
                                 {"communication_seconds", summary.communicationSeconds},
                                 {"parts", objectOf(summary.stepParts)},
                                 {"rounds", describeMicroBatches(summary)},
                                 {"ending", describeEnding(summary)}}}};
}

std::string formatPage(const json::Value &description) {
  std::string data;
  raw_string_ostream(data) << description;
  const auto [before, after] = kPage.split("{{plan}}");
  std::string page = before.str();
  // Only strings hold a "<". With it escaped, no string can end the element that holds the data.
  for (const char letter : data)
    letter == '<' ? page.append("\\u003c") : page.append(1, letter);
  return page + after.str();
}

} // namespace fsdpc::planner
