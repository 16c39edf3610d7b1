#include "planner/Memory.h"

#include <algorithm>
#include <numeric>

namespace fsdpc::planner {

using Kind = Schedule::Step::Kind;

Offloaded::Offloaded(const Graph &graph, const Schedule &schedule) : footprint(graph.footprint) {
  for (size_t segment = 0; segment < graph.segments.size(); ++segment)
    for (const Store store : {kWeights, kGradient, kOptimizerState})
      if (const Tier tier = schedule.places[segment].tiers[store]; tier != kDevice)
        bytes[tier][store] += graph.segments[segment].movable[store].bytes;
  for (const Schedule::Collective &copy : schedule.collectives)
    if (copy.isMove() && copy.isGather)
      bytes[copy.tier][kStores] += graph.tensorBytes[copy.tensor];
  for (const std::vector<StoredOperand> &operands : graph.invocations) {
    int64_t staged = 0;
    for (const StoredOperand &operand : operands)
      staged += schedule.places[operand.segment].tiers[operand.store] != kDevice ? aligned(operand.bytes) : 0;
    stagingBytes = std::max(stagingBytes, staged);
  }
  for (const Tier tier : {kHost, kDisk}) {
    footprint.weights -= bytes[tier][kWeights];
    footprint.gradients -= bytes[tier][kGradient];
    footprint.optimizer -= bytes[tier][kOptimizerState];
  }
  // A CPU's host memory is its own.
  footprint.buffers += graph.isGpu ? 0 : inTier(kHost);
  footprint.otherArena = std::max(footprint.otherArena, footprint.updateArena + stagingBytes);
}

int64_t Offloaded::inTier(Tier tier) const { return std::reduce(bytes[tier].begin(), bytes[tier].end()); }

int Arena::start(int64_t bytes, Content content, int64_t step, bool isKept) {
  buffers.push_back({bytes, isKept ? 0 : step, isKept ? steps - 1 : step, isKept});
  contents.push_back(content);
  return static_cast<int>(buffers.size()) - 1;
}

void Arena::followCall(const Schedule &schedule, Schedule::Step step, int64_t at, bool isBackward) {
  const Call &call = graph.calls[step.index];
  for (const Call::Read &read : call.reads)
    buffers[(isBackward && schedule.isRecomputed[read.tensor] != 0 ? ofRepeat : ofTensor)[read.tensor]].last = at;
  for (const int tensor : call.makes)
    (step.kind == Kind::Repeat ? ofRepeat : ofTensor)[tensor] = start(graph.tensorBytes[tensor], kActivations, at);
}

void Arena::followMove(const Schedule::Collective &copy, Kind kind, int64_t at) {
  if (copy.isGather && kind == Kind::Start)
    ofTensor[copy.tensor] = start(graph.tensorBytes[copy.tensor], kActivations, at);
  buffers[ofTensor[copy.tensor]].last = at;
}

void Arena::follow(const Schedule &schedule) {
  offloaded = Offloaded(graph, schedule);
  steps = std::ssize(schedule.steps);
  buffers.clear();
  contents.clear();
  ofTensor.resize(graph.tensorBytes.size());
  ofRepeat.resize(graph.tensorBytes.size());
  ofGradient.resize(graph.segments.size());
  ofMember.resize(schedule.members.size());
  for (int64_t at = 0; at < steps; ++at) {
    const Schedule::Step step = schedule.steps[at];
    if (step.kind == Kind::Call || step.kind == Kind::Repeat) {
      followCall(schedule, step, at, step.kind == Kind::Repeat || step.index >= graph.backwardStart);
    } else if (step.kind == Kind::Open) {
      ofGradient[step.index] = start(graph.segments[step.index].gradientBytes, kWholeGradients, at);
    } else if (step.kind == Kind::Reshard) {
      buffers[ofMember[step.index]].last = std::max(buffers[ofMember[step.index]].last, at);
    } else if (schedule.collectives[step.index].isMove()) {
      followMove(schedule.collectives[step.index], step.kind, at);
    } else {
      const Schedule::Collective &collective = schedule.collectives[step.index];
      for (int member = collective.firstMember; const int segment : schedule.segmentsOf(collective)) {
        if (collective.isGather && step.kind == Kind::Start)
          ofMember[member++] = start(graph.segments[segment].gatheredBytes, kGatheredWeights, at, collective.isOnce);
        else if (!collective.isGather && step.kind == Kind::Wait)
          buffers[ofGradient[segment]].last = at;
        else if (!collective.isGather && collective.isOnce)
          start(graph.segments[segment].gradientBytes, kWholeGradients, at, /*isKept=*/true);
      }
    }
  }
}

const std::vector<int64_t> &Arena::liveBytes() {
  live.assign(steps + 1, 0);
  for (const Lifetime &buffer : buffers) {
    live[buffer.first] += aligned(buffer.bytes);
    live[buffer.last + 1] -= aligned(buffer.bytes);
  }
  std::partial_sum(live.begin(), live.end(), live.begin());
  return live;
}

std::vector<BytesByContent> Arena::liveBytesByContent() const {
  std::vector<BytesByContent> all(steps + 1);
  for (size_t number = 0; number < buffers.size(); ++number) {
    all[buffers[number].first][contents[number]] += aligned(buffers[number].bytes);
    all[buffers[number].last + 1][contents[number]] -= aligned(buffers[number].bytes);
  }
  for (int64_t at = 1; at <= steps; ++at)
    std::ranges::transform(all[at], all[at - 1], all[at].begin(), std::plus());
  return all;
}

int64_t Arena::placedBytes() const { return std::max(place(buffers).arenaBytes, offloaded.footprint.otherArena); }

std::vector<std::pair<std::string, int64_t>> describePeak(const Graph &graph, const Schedule &schedule) {
  Arena arena(graph);
  arena.follow(schedule);
  const auto sum = [](const BytesByContent &bytes) { return std::reduce(bytes.begin(), bytes.end()); };
  const BytesByContent peak = std::ranges::max(arena.liveBytesByContent(), {}, sum);
  const Footprint &footprint = arena.getOffloaded().footprint;
  return {{"weights", footprint.weights},
          {"rounded weights", footprint.rounded},
          {"optimizer state", footprint.optimizer},
          {"gradient shards", footprint.gradients},
          {"buffers and batches", footprint.buffers},
          {"runtime", footprint.runtime},
          {"workspace", footprint.workspace},
          {"gathered weights", peak[kGatheredWeights]},
          {"whole gradients", peak[kWholeGradients]},
          {"activations", peak[kActivations]},
          {"rest of the arena", arena.placedBytes() - sum(peak)}};
}

} // namespace fsdpc::planner
