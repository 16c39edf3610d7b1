#include "planner/Alternatives.h"

#include "planner/Search.h"
#include "planner/Sizes.h"

#include "llvm/ADT/Sequence.h"
#include "llvm/Support/FormatVariadic.h"

using namespace llvm;

namespace fsdpc::planner {
namespace {

/// A gain below this is within the simulator's error, and not worth more axes or more memory.
constexpr double kMinMeshGain = 0.01;

/// The padding stays as it is, since that is small.
void reshard(Graph &graph, int64_t shards) {
  const auto scale = [&](int64_t &bytes) { bytes = bytes * graph.shards / shards; };
  Footprint &footprint = graph.footprint;
  for (int64_t *bytes : {&footprint.weights, &footprint.rounded, &footprint.optimizer, &footprint.gradients})
    scale(*bytes);
  for (Segment &segment : graph.segments)
    for (Segment::Movable &store : segment.movable)
      for (int64_t *bytes : {&store.bytes, &store.readBytes, &store.writtenBytes})
        scale(*bytes);
  for (Ending &ending : graph.endings)
    if (ending.kind == Ending::Kind::Compute)
      ending.work.bytes *= static_cast<double>(graph.shards) / static_cast<double>(shards);
  graph.shards = shards;
}

std::string verdictOn(const Alternative &loser, const Alternative &winner) {
  const auto share = [&](double seconds) { return formatv("{0:f0}%", 100 * seconds / winner.seconds).str(); };
  if (!loser.fits() && loser.peakBytes > 0)
    return "its smallest plan takes " + formatBytes(loser.peakBytes);
  if (!loser.fits())
    return "its compute alone takes " + share(loser.computeSeconds - winner.seconds) + " longer";
  if (loser.seconds < winner.seconds * (1 + kMinMeshGain))
    return loser.meshRanks > winner.meshRanks ? "it is about as fast, and splits more" : "it is about as fast";
  const double compute = loser.computeSeconds - winner.computeSeconds;
  const double repeats = loser.repeatSeconds - winner.repeatSeconds;
  const double waiting = loser.seconds - winner.seconds - compute - repeats;
  const auto cause = std::max<std::pair<double, StringRef>>(
      {{compute, "compute"}, {repeats, "recomputation"}, {waiting, "communication"}});
  return "it takes " + share(loser.seconds - winner.seconds) + " longer, most of all for " + cause.second.str();
}

} // namespace

void estimate(Graph graph, const Machine &machine, const Space &space, Limits limits, Alternative &alternative) {
  reshard(graph, alternative.shards);
  if (space.offloading.tiers.empty() && graph.footprint.besideArena() > limits.budgetBytes) {
    alternative.peakBytes = graph.footprint.besideArena();
    return;
  }
  const Costs costs(graph, machine);
  const auto turns = static_cast<double>(graph.microBatches);
  for (const int call : seq(static_cast<int>(graph.calls.size())))
    alternative.computeSeconds += turns * costs.secondsOfCall(call);
  for (const Ending &ending : graph.endings)
    alternative.computeSeconds += ending.kind == Ending::Kind::Compute ? costs.secondsOf(ending) : 0;
  if (alternative.computeSeconds > limits.seconds * (1 + kMinMeshGain))
    return;

  Search search(graph, machine, space, Search::Effort::Rough);
  const int64_t unmovable = graph.footprint.besideArena() - search.movableBytes();
  const Found found = search.roughlyWithin(limits.budgetBytes - unmovable);
  alternative.peakBytes = unmovable + found.bytes;
  if (alternative.peakBytes > limits.budgetBytes)
    return;
  alternative.seconds = found.seconds;
  Scheduler scheduler(graph);
  for (const Schedule::Step step : scheduler.run(found.plan).steps)
    alternative.repeatSeconds +=
        step.kind == Schedule::Step::Kind::Repeat ? turns * costs.secondsOfCall(step.index) : 0;
}

void rank(std::vector<Alternative> &alternatives, int64_t ranks) {
  // Those that fit come first, then those that are too slow, those that are too large, and those that were refused.
  std::ranges::stable_sort(alternatives, {}, [](const Alternative &each) {
    return std::tuple(!each.fits(), each.seconds, each.peakBytes + each.computeSeconds == 0, each.peakBytes,
                      each.computeSeconds);
  });
  const auto close = std::ranges::find_if(alternatives, [&](const Alternative &each) {
    return !each.fits() || each.seconds > alternatives.front().seconds * (1 + kMinMeshGain);
  });
  const auto plainest = std::ranges::min_element(alternatives.begin(), close, {}, [&](const Alternative &each) {
    return std::pair(each.meshRanks, ranks / each.shards);
  });
  std::rotate(alternatives.begin(), plainest, plainest + 1);
  for (Alternative &loser : drop_begin(alternatives))
    if (loser.verdict.empty())
      loser.verdict = verdictOn(loser, alternatives.front());
}

json::Value toJSON(const Alternative &alternative) {
  return json::Object{
      {"mesh", alternative.mesh},
      {"shards", alternative.shards},
      {"step_seconds", alternative.seconds},
      {"peak_bytes", alternative.peakBytes},
      {"verdict", json::isUTF8(alternative.verdict) ? alternative.verdict : json::fixUTF8(alternative.verdict)}};
}

bool fromJSON(const json::Value &value, Alternative &alternative, json::Path path) {
  json::ObjectMapper fields(value, path);
  return fields && fields.map("mesh", alternative.mesh) && fields.map("shards", alternative.shards) &&
         fields.map("step_seconds", alternative.seconds) && fields.map("peak_bytes", alternative.peakBytes) &&
         fields.map("verdict", alternative.verdict) && alternative.shards > 0;
}

std::string nameOf(const Alternative &alternative, int64_t ranks) {
  const std::string mesh = alternative.mesh.empty() ? "data-parallel" : alternative.mesh;
  return alternative.shards < ranks ? formatv("{0}, {1} replicas", mesh, ranks / alternative.shards).str() : mesh;
}

} // namespace fsdpc::planner
