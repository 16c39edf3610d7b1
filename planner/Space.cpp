#include "planner/Space.h"

#include <algorithm>
#include <map>

namespace fsdpc::planner {
namespace {

/// An activation that is this many times smaller than the largest is a statistic or an index, and is always kept.
constexpr int64_t kSmallShare = 64;

std::string withoutDigits(std::string text) {
  std::erase_if(text, [](char letter) { return letter >= '0' && letter <= '9'; });
  return text;
}

class SpaceBuilder {
public:
  SpaceBuilder(const Graph &graph, Space &space) : graph(graph), space(space) {
    // On a CPU, the host's memory is the device's.
    std::ranges::copy_if(space.offloading.tiers, std::back_inserter(tiers),
                         [&](Tier tier) { return tier == kDisk || graph.isGpu; });
  }

  void addPlaces() {
    std::vector<uint8_t> options = {kDevice};
    options.insert(options.end(), tiers.begin(), tiers.end());
    for (int segment = 0; segment < std::ssize(graph.segments); ++segment) {
      const auto &movable = graph.segments[segment].movable;
      for (const Store store : {kWeights, kGradient, kOptimizerState})
        add(segment, choiceOf(store), options, movable[store].bytes > 0);
      if (graph.isGpu && !tiers.empty() && movable[kGradient].bytes > 0 && graph.invocations.empty()) {
        space.start.set(segment, kUpdatesOnHost, 1);
        add(segment, kUpdatesOnHost, {0, 1});
      }
    }
  }

  void addSegments(bool reshardsAfterForward) {
    const auto [forward, backward, gradients] = SegmentUses(graph);
    const bool hasBackward = graph.backwardStart < std::ssize(graph.calls);
    for (int segment = 0; segment < std::ssize(graph.segments); ++segment) {
      // Recomputation may read in backward what only forward did.
      const bool isRegathered = backward.has(segment) || (forward.has(segment) && hasBackward);
      const bool mayReshard = reshardsAfterForward && forward.has(segment) && hasBackward;
      std::vector<uint8_t> residencies = {kThroughBackward};
      if (mayReshard)
        residencies.insert(residencies.begin(), kForOnePass);
      if (graph.microBatches > 1 && (forward.has(segment) || backward.has(segment)))
        residencies.push_back(kForTheStep);
      add(segment, kResidency, residencies);
      add(segment, kReducesOnce, {0, 1},
          gradients.has(segment) && graph.microBatches > 1 && graph.shardsOf(graph.segments[segment]) > 1);
      add(segment, kLeadInForward, {0, 1, 2, 4, 8}, forward.has(segment) && forward.first[segment] > 0);
      add(segment, kLeadInBackward, {0, 1, 2, 4, 8}, isRegathered);
      add(segment, kLag, {0, 1, 2, 4, 8}, gradients.has(segment) && segment != gradients.order.back());
      add(segment, kJoinsInForward, {0, 1}, forward.has(segment) && segment != forward.order.front());
      add(segment, kJoinsInBackward, {0, 1}, isRegathered);
      add(segment, kJoinsReduction, {0, 1}, gradients.has(segment) && segment != gradients.order.front());
    }
  }

  void addTensors() {
    const std::vector<TensorUse> uses = findTensorUses(graph);
    std::map<std::pair<std::string, std::string>, int> countsInBlocks;
    for (int tensor = 0; tensor < std::ssize(uses); ++tensor) {
      const TensorUse &use = uses[tensor];
      const Call &maker = graph.calls[use.maker];
      std::vector<uint8_t> fates = {Fate::kKept};
      if (use.isWorthRecomputing)
        fates.push_back(Fate::kRecomputed);
      for (const Tier tier : use.isWorthMoving ? tiers : std::vector<Tier>())
        for (int reach = 0; reach < Fate::kReaches; ++reach)
          fates.push_back(Fate::moved(tier, reach));
      if (fates.size() == 1)
        continue;
      const auto isInside = [&](int reader) { return graph.calls[reader].block == maker.block; };
      // A temporary costs nothing until something that is recomputed needs it, and is then recomputed too.
      if (use.isWorthRecomputing && !use.isSaved && std::ranges::all_of(use.forwardReaders, isInside)) {
        space.start.values[Plan::slotOf(graph, tensor)] = Fate::kRecomputed;
        continue;
      }
      const std::string kind = withoutDigits(maker.module) + " " + maker.name;
      space.decisions.push_back(
          {Plan::slotOf(graph, tensor), fates, kind + std::to_string(countsInBlocks[{maker.block, kind}]++)});
    }
  }

private:
  void add(int segment, Choice choice, std::vector<uint8_t> options, bool matters = true) {
    if (matters && options.size() > 1)
      space.decisions.push_back({Plan::slotOf(segment, choice), std::move(options),
                                 withoutDigits(graph.segments[segment].name) + std::to_string(choice)});
  }

  const Graph &graph;
  Space &space;
  std::vector<Tier> tiers;
};

} // namespace

std::vector<TensorUse> findTensorUses(const Graph &graph) {
  std::vector<TensorUse> uses(graph.tensorBytes.size());
  for (int number = 0; number < std::ssize(graph.calls); ++number) {
    const Call &call = graph.calls[number];
    for (const int tensor : call.makes)
      uses[tensor] = {number,
                      {},
                      false,
                      number < graph.backwardStart && call.isRepeatable,
                      number < graph.backwardStart && call.isOperator};
    for (const auto [tensor, writer] : call.reads) {
      if (number < graph.backwardStart)
        uses[tensor].forwardReaders.push_back(number);
      uses[tensor].isSaved |= number >= graph.backwardStart && writer < graph.backwardStart;
      uses[tensor].isWorthRecomputing &= writer >= graph.backwardStart || graph.calls[writer].isRepeatable;
    }
  }
  int64_t largest = 0;
  for (size_t tensor = 0; tensor < uses.size(); ++tensor)
    largest =
        std::max(largest, uses[tensor].isSaved && uses[tensor].isWorthRecomputing ? graph.tensorBytes[tensor] : 0);
  for (size_t tensor = 0; tensor < uses.size(); ++tensor) {
    const bool isLarge = largest > 0 && graph.tensorBytes[tensor] * kSmallShare >= largest;
    uses[tensor].isWorthRecomputing &= isLarge;
    uses[tensor].isWorthMoving &= isLarge;
  }
  for (const int tensor : graph.immovable)
    uses[tensor].isWorthMoving = false;
  return uses;
}

Space::Space(const Graph &graph, const Defaults &defaults, Offloading offloading)
    : start(defaultPlan(graph, defaults)), offloading(std::move(offloading)) {
  SpaceBuilder builder(graph, *this);
  builder.addSegments(defaults.reshardsAfterForward);
  builder.addTensors();
  builder.addPlaces();
}

void Space::fix(int slot, uint8_t value) {
  start.values[slot] = value;
  std::erase_if(decisions, [&](const Decision &decision) { return decision.slot == slot; });
}

} // namespace fsdpc::planner
