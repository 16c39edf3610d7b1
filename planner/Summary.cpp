#include "planner/Summary.h"

namespace fsdpc::planner {
namespace {

using Kind = Schedule::Step::Kind;

bool isCall(Schedule::Step step) { return step.kind == Kind::Call || step.kind == Kind::Repeat; }

bool movesOffloaded(const Schedule &schedule, int number) {
  const Schedule::Collective &collective = schedule.collectives[number];
  return collective.isMove() || llvm::any_of(schedule.segmentsOf(collective), [&](int segment) {
           const Places &places = schedule.places[segment];
           return collective.isGather ? places.tiers[kWeights] != kDevice : places != Places();
         });
}

void addChoices(Summary &summary) {
  const auto &[graph, schedule] = std::tie(summary.graph, summary.schedule);
  summary.choices.resize(graph.segments.size());
  std::vector<uint8_t> isCarried(graph.segments.size());
  bool isBackward = false;
  for (const Schedule::Step step : schedule.steps) {
    if (isCall(step)) {
      isBackward |= step.index >= graph.backwardStart;
      summary.repeatedCalls += step.kind == Kind::Repeat || graph.calls[step.index].isRepeat ? 1 : 0;
      for (const int segment : graph.calls[step.index].weights) {
        if (isBackward && isCarried[segment] != 0 && summary.choices[segment].gathered == "pass")
          summary.choices[segment].gathered = "backward";
        isCarried[segment] |= isBackward ? 0 : 1;
      }
    } else if (step.kind == Kind::Reshard) {
      isCarried[schedule.members[step.index]] = 0;
    } else if (step.kind == Kind::Start) {
      const Schedule::Collective &collective = schedule.collectives[step.index];
      if (collective.isMove())
        continue;
      (collective.isGather ? summary.gathers : summary.reductions) += collective.isOnce ? 1 : graph.microBatches;
      for (const int segment : schedule.segmentsOf(collective)) {
        if (collective.isGather)
          summary.choices[segment].gathered = collective.isOnce ? "step" : "pass";
        else
          summary.choices[segment].reduce = collective.isOnce ? "last" : "each";
      }
    }
  }
}

void addPlaces(Summary &summary) {
  for (const auto [segment, places, choices] :
       llvm::zip_equal(summary.graph.segments, summary.schedule.places, summary.choices)) {
    for (const Store store : {kWeights, kGradient, kOptimizerState})
      choices.tiers[store] = segment.movable[store].bytes > 0 ? kTierNames[places.tiers[store]] : "-";
    choices.update = segment.updateBytes > 0 ? kTierNames[places.updatesOnHost ? kHost : kDevice] : "-";
  }
  constexpr std::array kNames = {"weights", "gradient shards", "optimizer state", "activations"};
  for (const Tier tier : {kHost, kDisk})
    for (const auto [name, bytes] : llvm::zip_equal(kNames, summary.offloaded.bytes[tier]))
      summary.offloadedParts[tier].emplace_back(name, bytes);
}

void addTimes(Summary &summary) {
  const auto &[graph, schedule] = std::tie(summary.graph, summary.schedule);
  Simulator simulator(graph, summary.machine);
  const Costs &costs = simulator.getCosts();
  summary.stepSeconds = simulator.stepSeconds(schedule);
  double compute = 0;
  double repeats = 0;
  double waiting = 0;
  double lost = 0;
  double copying = simulator.offloadedEndingSeconds(schedule);
  for (const MicroBatch microBatch : microBatchesOf(graph.microBatches)) {
    const Timeline &timeline =
        summary.timelines.emplace_back(microBatch, simulator.timelineOf(schedule, microBatch)).second;
    const auto count = static_cast<double>(microBatch.count);
    for (const auto [step, interval] : llvm::zip_equal(schedule.steps, timeline.steps)) {
      const double alone = isCall(step) ? costs.secondsOfCall(step.index) : 0;
      (isCall(step) && (step.kind == Kind::Repeat || graph.calls[step.index].isRepeat) ? repeats : compute) +=
          count * alone;
      double &stalled = step.kind == Kind::Wait && movesOffloaded(schedule, step.index) ? copying : waiting;
      (isCall(step) && !graph.calls[step.index].shuffles() ? lost : stalled) +=
          count * std::max(interval.end - interval.begin - alone, 0.0);
    }
    summary.communicationSeconds += count * timeline.communicationSeconds;
  }
  double update = 0;
  for (const Ending &ending : graph.endings) {
    (ending.kind == Ending::Kind::Compute ? update : waiting) += costs.secondsOf(ending);
    summary.communicationSeconds += ending.kind == Ending::Kind::Compute ? 0 : costs.secondsOf(ending);
  }
  summary.stepParts = {{"compute", compute},
                       {"recomputation", repeats},
                       {"exposed communication", waiting},
                       {"compute slowed by other streams", lost},
                       {"update", update}};
  if (summary.offloaded.inTier(kHost) + summary.offloaded.inTier(kDisk) > 0)
    summary.stepParts.emplace_back("exposed offloading", copying);
}

} // namespace

Summary::Summary(const Graph &graph, const Schedule &schedule, const Machine &machine)
    : graph(graph), schedule(schedule), machine(machine), peakParts(describePeak(graph, schedule)),
      offloaded(graph, schedule) {
  for (const auto &[name, bytes] : peakParts)
    peakBytes += bytes;
  addChoices(*this);
  addPlaces(*this);
  addTimes(*this);
}

} // namespace fsdpc::planner
