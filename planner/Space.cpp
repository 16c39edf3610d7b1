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
  SpaceBuilder(const Graph &graph, Space &space) : graph(graph), space(space) {}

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
      add(segment, kReducesOnce, {0, 1}, gradients.has(segment) && graph.microBatches > 1 && graph.shards > 1);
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
      if (!use.isWorthRecomputing)
        continue;
      const auto isInside = [&](int reader) { return graph.calls[reader].block == maker.block; };
      // A temporary costs nothing until something that is recomputed needs it, and is then recomputed too.
      if (!use.isSaved && std::ranges::all_of(use.forwardReaders, isInside)) {
        space.start.values[Plan::slotOf(graph, tensor)] = 1;
        continue;
      }
      const std::string kind = withoutDigits(maker.module) + " " + maker.name;
      space.decisions.push_back(
          {Plan::slotOf(graph, tensor), {0, 1}, kind + std::to_string(countsInBlocks[{maker.block, kind}]++)});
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
};

} // namespace

std::vector<TensorUse> findTensorUses(const Graph &graph) {
  std::vector<TensorUse> uses(graph.tensorBytes.size());
  for (int number = 0; number < std::ssize(graph.calls); ++number) {
    const Call &call = graph.calls[number];
    for (const int tensor : call.makes)
      uses[tensor] = {number, {}, false, number < graph.backwardStart && call.isRepeatable};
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
  for (size_t tensor = 0; tensor < uses.size(); ++tensor)
    uses[tensor].isWorthRecomputing &= largest > 0 && graph.tensorBytes[tensor] * kSmallShare >= largest;
  return uses;
}

Space::Space(const Graph &graph, const Defaults &defaults) : start(defaultPlan(graph, defaults)) {
  SpaceBuilder builder(graph, *this);
  builder.addSegments(defaults.reshardsAfterForward);
  builder.addTensors();
}

void Space::fix(int slot, uint8_t value) {
  start.values[slot] = value;
  std::erase_if(decisions, [&](const Decision &decision) { return decision.slot == slot; });
}

} // namespace fsdpc::planner
