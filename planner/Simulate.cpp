#include "planner/Simulate.h"

namespace fsdpc::planner {

using Kind = Schedule::Step::Kind;

std::vector<MicroBatch> microBatchesOf(int64_t count) {
  if (count == 1)
    return {{true, true}};
  if (count == 2)
    return {{true, false}, {false, true}};
  return {{true, false}, {false, false, count - 2}, {false, true}};
}

void Simulator::reset(const Schedule &schedule) {
  now = 0;
  for (Queue &queue : queues) {
    queue.tasks.clear();
    queue.next = 0;
  }
  tasksLeft.assign(schedule.collectives.size() + graph.shuffles.size(), 0);
}

void Simulator::add(const Schedule &schedule, const Task &task) {
  if (task.seconds > 0) {
    queues[task.collective >= std::ssize(schedule.collectives) || schedule.collectives[task.collective].isGather ? 0
                                                                                                                 : 1]
        .tasks.push_back(task);
    ++tasksLeft[task.collective];
  }
}

void Simulator::addCopy(const Schedule &schedule, int number, Tier tier, double readBytes, double writtenBytes) {
  const TransferCost cost = costs.copy(tier, readBytes, writtenBytes);
  add(schedule, {number, cost.latencySeconds + cost.linkSeconds, cost.computeShare,
                 tier == kDisk ? Resource::Disk : Resource::None});
}

void Simulator::addCopies(const Schedule &schedule, int number, MicroBatch microBatch) {
  const Schedule::Collective &collective = schedule.collectives[number];
  for (const int index : schedule.segmentsOf(collective)) {
    const Segment &segment = graph.segments[index];
    const Places &places = schedule.places[index];
    if (places == Places())
      continue;
    const Store store = collective.isGather ? kWeights : kGradient;
    const auto bytes = static_cast<double>(segment.movable[store].bytes);
    if (collective.isGather)
      addCopy(schedule, number, places.tiers[store], bytes, 0);
    else if (!graph.updatesEarly)
      addCopy(schedule, number, places.tiers[store], microBatch.isFirst ? 0 : bytes, bytes);
    else
      add(schedule, {number, costs.offloadedUpdateSeconds(segment, places), 0,
                     std::ranges::count(places.tiers, kDisk) > 0 ? Resource::Disk : Resource::None});
  }
}

void Simulator::start(const Schedule &schedule, int number, MicroBatch microBatch) {
  const Schedule::Collective &collective = schedule.collectives[number];
  if (collective.isMove()) {
    const auto bytes = static_cast<double>(graph.tensorBytes[collective.tensor]);
    addCopy(schedule, number, collective.tier, collective.isGather ? bytes : 0, collective.isGather ? 0 : bytes);
    return;
  }
  double bytes = 0;
  double updateBytes = 0;
  for (const int index : schedule.segmentsOf(collective)) {
    const Segment &segment = graph.segments[index];
    bytes += static_cast<double>(collective.isGather ? segment.gatheredBytes : segment.gradientBytes);
    updateBytes += static_cast<double>(segment.updateBytes);
  }
  const auto add = [&](double seconds, double computeShare, Resource resource = Resource::None) {
    this->add(schedule, {number, seconds, computeShare, resource});
  };
  // A copy reads and writes its bytes, and a sum reads twice as many.
  if (collective.isOnce && !collective.isGather && !(microBatch.isFirst && microBatch.isLast))
    add(costs.streamSeconds(bytes * (microBatch.isFirst ? 2 : 3)), 1);
  if (collective.isOnce && !(collective.isGather ? microBatch.isFirst : microBatch.isLast))
    return;
  const auto send = [&](const TransferCost &transfer) {
    if (timeline != nullptr)
      timeline->communicationSeconds += transfer.latencySeconds + transfer.linkSeconds;
    add(transfer.latencySeconds, 0);
    add(transfer.linkSeconds, transfer.computeShare, Resource::Link);
  };
  const Segment &first = graph.segments[schedule.segmentsOf(collective).front()];
  const auto shards = static_cast<double>(graph.shardsOf(first));
  if (collective.isGather)
    addCopies(schedule, number, microBatch);
  send(costs.transfer(collective.isGather, bytes, first.slabs));
  if (!collective.isGather && graph.updatesEarly)
    add(costs.updateSeconds(updateBytes / shards), 1);
  else
    add(costs.streamSeconds(bytes / shards * (collective.isGather || collective.isOnce || microBatch.isFirst ? 2 : 3)),
        1);
  if (!collective.isGather && microBatch.isLast && graph.hasReplicas())
    send(costs.sumOfReplicas(bytes / shards));
  if (!collective.isGather)
    addCopies(schedule, number, microBatch);
}

double Simulator::advance(double computeSeconds) {
  const std::array<Task *, 2> tasks = {queues[0].front(), queues[1].front()};
  const bool areSharing = tasks[0] != nullptr && tasks[1] != nullptr && tasks[0]->resource != Resource::None &&
                          tasks[0]->resource == tasks[1]->resource;
  double rate = areSharing ? 0.5 : 1;
  double taken = 0;
  double shortest = HUGE_VAL;
  for (const Task *task : tasks) {
    taken += task != nullptr ? rate * task->computeShare : 0;
    shortest = task != nullptr ? std::min(shortest, task->seconds) : shortest;
  }
  rate /= std::max(taken, 1.0);
  const double computeRate = std::max(1 - taken, 0.0);
  const bool computeEndsFirst = computeRate > 0 && computeSeconds / computeRate < shortest / rate;
  const double seconds = computeEndsFirst ? computeSeconds / computeRate : shortest / rate;
  for (size_t stream = 0; stream < tasks.size(); ++stream) {
    Task *task = tasks[stream];
    if (task == nullptr)
      continue;
    if (timeline != nullptr && task->collective < std::ssize(timeline->collectives)) {
      Interval &interval = timeline->collectives[task->collective];
      interval = {interval.end == 0 ? now : interval.begin, now + seconds};
    }
    task->seconds -= computeEndsFirst ? seconds * rate : shortest;
    if (task->seconds <= 0) {
      --tasksLeft[task->collective];
      ++queues[stream].next;
    }
  }
  now += seconds;
  return computeEndsFirst ? 0 : computeSeconds - (seconds * computeRate);
}

void Simulator::compute(double seconds) {
  while (seconds > 0)
    seconds = advance(seconds);
}

void Simulator::take(const Schedule &schedule, Schedule::Step step, MicroBatch microBatch) {
  if (step.kind == Kind::Start)
    start(schedule, step.index, microBatch);
  int awaited = step.kind == Kind::Wait ? step.index : -1;
  if (step.kind == Kind::Call || step.kind == Kind::Repeat) {
    const Call &call = graph.calls[step.index];
    const auto first = static_cast<int>(schedule.collectives.size());
    awaited = call.awaitsShuffle >= 0 ? first + call.awaitsShuffle : -1;
    if (call.startsShuffle >= 0) {
      const TransferCost cost = costs.shuffle(call.startsShuffle);
      const Shuffle &shuffle = graph.shuffles[call.startsShuffle];
      add(schedule, {first + call.startsShuffle, cost.latencySeconds, 0, Resource::None});
      add(schedule, {first + call.startsShuffle, cost.linkSeconds, cost.computeShare, Resource::Link});
      add(schedule, {first + call.startsShuffle,
                     costs.streamSeconds(2 * shuffle.bytes / static_cast<double>(shuffle.members)), 1, Resource::None});
      if (timeline != nullptr)
        timeline->communicationSeconds += cost.latencySeconds + cost.linkSeconds;
    }
  }
  while (awaited >= 0 && tasksLeft[awaited] > 0)
    advance(HUGE_VAL);
}

double Simulator::stepSeconds(const Schedule &schedule) {
  stops.clear();
  double pending = 0;
  for (const Schedule::Step step : schedule.steps) {
    const bool isCall = step.kind == Kind::Call || step.kind == Kind::Repeat;
    pending += isCall ? costs.secondsOfCall(step.index) : 0;
    if (isCall ? graph.calls[step.index].shuffles() : step.kind == Kind::Start || step.kind == Kind::Wait)
      stops.push_back({std::exchange(pending, 0), step});
  }
  double total = 0;
  for (const MicroBatch microBatch : microBatchesOf(graph.microBatches)) {
    reset(schedule);
    for (const Stop &stop : stops) {
      compute(stop.computeSeconds);
      take(schedule, stop.step, microBatch);
    }
    total += (now + pending) * static_cast<double>(microBatch.count);
  }
  for (const Ending &ending : graph.endings)
    total += costs.secondsOf(ending);
  return total + offloadedEndingSeconds(schedule);
}

double Simulator::offloadedEndingSeconds(const Schedule &schedule) const {
  double seconds = 0;
  for (size_t segment = 0; !graph.updatesEarly && segment < graph.segments.size(); ++segment)
    seconds += costs.offloadedUpdateSeconds(graph.segments[segment], schedule.places[segment]);
  return seconds;
}

Timeline Simulator::timelineOf(const Schedule &schedule, MicroBatch microBatch) {
  Timeline result{{}, std::vector<Interval>(schedule.collectives.size())};
  timeline = &result;
  reset(schedule);
  for (const Schedule::Step step : schedule.steps) {
    const double begin = now;
    if (step.kind == Kind::Call || step.kind == Kind::Repeat)
      compute(costs.secondsOfCall(step.index));
    take(schedule, step, microBatch);
    result.steps.push_back({begin, now});
  }
  timeline = nullptr;
  return result;
}

} // namespace fsdpc::planner
