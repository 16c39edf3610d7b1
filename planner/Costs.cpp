#include "planner/Costs.h"

#include <cmath>

namespace fsdpc::planner {
namespace {

// A collective is a ring. Each member sends all but its own part, and a host's members share its links to other hosts.
TransferCost costOfRing(const Machine &machine, bool isGather, double bytes, int64_t members, int64_t stride) {
  const int64_t onHost = std::clamp<int64_t>(machine.ranksPerHost / stride, 1, members);
  const int64_t crossings = members > onHost ? std::min((members + onHost - 1) / onHost, members - 1) : 0;
  const auto rateOf = [&](const Link &link) {
    return isGather ? link.gatherBytesPerSecond : link.reduceBytesPerSecond;
  };
  const double inside = rateOf(machine.insideHost);
  const double between = rateOf(machine.betweenHosts) * static_cast<double>(onHost);
  const bool isBetweenSlower = crossings > 0 && (onHost == 1 || between < inside);
  const double sent = bytes * static_cast<double>(members - 1) / static_cast<double>(members);
  return {(static_cast<double>(members - 1 - crossings) * machine.insideHost.hopSeconds) +
              (static_cast<double>(crossings) * machine.betweenHosts.hopSeconds),
          sent / (isBetweenSlower ? between : inside),
          (isBetweenSlower ? machine.betweenHosts : machine.insideHost).computeShare};
}

/// The share of a GPU's rate that a matmul of this shape reaches. Its result is cut into tiles, which the processors
/// take in waves, so the last tile of a row and the last wave are partly idle. Each tile also fills and drains a
/// pipeline.
double efficiencyOf(const Work::Shape &shape, const Tiles &tiles) {
  if (shape.count == 0 || tiles.processors == 0 || shape.rows * shape.columns * shape.depth == 0)
    return 1;
  const auto filled = [&](double rows, double columns) {
    const double count = shape.count * std::ceil(shape.rows / rows) * std::ceil(shape.columns / columns);
    return shape.count * shape.rows * shape.columns /
           (std::ceil(count / tiles.processors) * tiles.processors * rows * columns);
  };
  // A library also has smaller tiles, which load more for each flop.
  constexpr double kSmallTileShare = 0.8;
  const double best = std::max({filled(tiles.rows, tiles.columns), filled(tiles.columns, tiles.rows),
                                kSmallTileShare * filled(tiles.rows / 2, tiles.columns / 2)});
  return best * shape.depth / (shape.depth + tiles.idleDepth);
}

} // namespace

TransferCost costOfShuffle(const Machine &machine, const Shuffle &shuffle) {
  if (!shuffle.isAllToAll)
    return costOfRing(machine, /*isGather=*/true, shuffle.bytes, shuffle.members, shuffle.stride);
  // Each rank sends every other its part directly, and those on other hosts over its own link.
  const int64_t onHost = std::clamp<int64_t>(machine.ranksPerHost / shuffle.stride, 1, shuffle.members);
  const double part = shuffle.bytes / static_cast<double>(shuffle.members);
  const double inside = part * static_cast<double>(onHost - 1) / machine.insideHost.gatherBytesPerSecond;
  const double between =
      part * static_cast<double>(shuffle.members - onHost) / machine.betweenHosts.gatherBytesPerSecond;
  const Link &link = between > 0 ? machine.betweenHosts : machine.insideHost;
  return {link.hopSeconds, std::max(inside, between), link.computeShare};
}

Costs::Costs(const Graph &graph, const Machine &machine) : graph(graph), machine(machine) {
  callSeconds.reserve(graph.calls.size());
  for (const Call &call : graph.calls)
    callSeconds.push_back(secondsOf(call.work));
}

double Costs::secondsOf(const Work &work) const {
  if (work.bytes == 0)
    return 0;
  if (work.kind == Work::Kind::Update)
    return machine.callSeconds + updateSeconds(work.bytes);
  const Flops &rates = work.kind == Work::Kind::Attention ? machine.attention : machine.matmul;
  const double arithmetic = work.flops / (work.isNarrow ? rates.narrow : rates.wide) / machine.clockShare() /
                            efficiencyOf(work.shape, machine.tiles) / (work.isWindowed ? machine.windowShare : 1);
  const double traffic = streamSeconds(work.bytes);
  // A GPU loads while it multiplies. A CPU packs its operands first.
  return machine.callSeconds + streamSeconds(work.extraBytes) +
         (machine.isGpu ? std::max(arithmetic, traffic) : arithmetic + traffic);
}

TransferCost Costs::transfer(bool isGather, double bytes, int64_t slabs) const {
  return costOfRing(machine, isGather, bytes, graph.shards / slabs, slabs);
}

TransferCost Costs::sumOfReplicas(double shardBytes) const {
  const TransferCost scatter = costOfRing(machine, false, shardBytes, graph.ranks / graph.shards, graph.shards);
  const TransferCost gather = costOfRing(machine, true, shardBytes, graph.ranks / graph.shards, graph.shards);
  return {scatter.latencySeconds + gather.latencySeconds, scatter.linkSeconds + gather.linkSeconds,
          scatter.computeShare};
}

TransferCost Costs::copy(Tier tier, double readBytes, double writtenBytes) const {
  if (tier == kDevice || readBytes + writtenBytes == 0)
    return {};
  const double overLink = std::max(readBytes, writtenBytes) / machine.host.copyBytesPerSecond;
  if (tier == kHost)
    return {machine.callSeconds, overLink, machine.isGpu ? 0.0 : 1.0};
  const Disk &disk = machine.disk;
  const auto sharers = static_cast<double>(ranksOnHost());
  const double onDisk = sharers * ((readBytes / disk.readBytesPerSecond) + (writtenBytes / disk.writeBytesPerSecond));
  return {disk.latencySeconds, std::max(onDisk, overLink), disk.computeShare / sharers};
}

double Costs::offloadedUpdateSeconds(const Segment &segment, const Places &places) const {
  if (places == Places())
    return 0;
  const double bytes = static_cast<double>(segment.updateBytes) / static_cast<double>(graph.shardsOf(segment));
  double copying = 0;
  for (const Tier tier : {kHost, kDisk}) {
    int64_t read = 0;
    int64_t written = 0;
    for (const Store store : {kWeights, kGradient, kOptimizerState}) {
      read += places.tiers[store] == tier ? segment.movable[store].readBytes : 0;
      written += places.tiers[store] == tier ? segment.movable[store].writtenBytes : 0;
    }
    const TransferCost cost = copy(tier, static_cast<double>(read), static_cast<double>(written));
    copying += tier == kHost && places.updatesOnHost ? 0 : cost.latencySeconds + cost.linkSeconds;
  }
  const double onHost = bytes * static_cast<double>(ranksOnHost()) / machine.host.updateBytesPerSecond;
  // The kernels run while the next pieces are copied.
  return std::max({copying, places.updatesOnHost ? onHost : 0, updateSeconds(bytes)}) - updateSeconds(bytes);
}

double Costs::secondsOf(const Ending &ending) const {
  const auto alone = [&](bool isGather, int64_t members, int64_t stride) {
    const TransferCost cost = costOfRing(machine, isGather, ending.work.bytes, members, stride);
    return cost.latencySeconds + cost.linkSeconds;
  };
  switch (ending.kind) {
  case Ending::Kind::Gather:
    return alone(true, graph.shards, 1);
  case Ending::Kind::Sum:
    return alone(false, graph.ranks, 1);
  default:
    return secondsOf(ending.work);
  }
}

} // namespace fsdpc::planner
