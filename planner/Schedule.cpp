#include "planner/Schedule.h"

#include <algorithm>
#include <limits>
#include <set>
#include <tuple>
#include <utility>

namespace fsdpc::planner {
namespace {

using Kind = Schedule::Step::Kind;

/// The ranks of the steps that go just before a boundary's own step, of that step, and of those just after it.
int rankBefore(int boundary) { return 3 * boundary; }
int rankAt(int boundary) { return (3 * boundary) + 1; }
int rankAfter(int boundary) { return (3 * boundary) + 2; }

constexpr int kFirstRank = std::numeric_limits<int>::min();
constexpr int kLastRank = std::numeric_limits<int>::max();

} // namespace

Plan serialPlanOf(const Graph &graph, const Schedule &schedule) {
  Plan plan = Plan::serial(graph);
  // The next gather of a segment is for backward if it has had one, or if forward does not read it.
  std::vector<uint8_t> isForForward(graph.segments.size());
  for (const Call &call : std::span(graph.calls).first(graph.backwardStart))
    for (const int segment : call.weights)
      isForForward[segment] = 1;
  for (const Schedule::Collective &collective : schedule.collectives) {
    for (uint8_t joins = 0; const int segment : schedule.segmentsOf(collective)) {
      if (collective.isGather) {
        const bool isForward = std::exchange(isForForward[segment], 0) != 0;
        const Residency residency = isForward ? kThroughBackward : kForOnePass;
        plan.set(segment, kResidency, collective.isOnce ? kForTheStep : residency);
        plan.set(segment, isForward ? kJoinsInForward : kJoinsInBackward, joins);
      } else {
        plan.set(segment, kReducesOnce, collective.isOnce ? 1 : 0);
        plan.set(segment, kJoinsReduction, joins);
      }
      joins = 1;
    }
  }
  return plan;
}

Scheduler::Scheduler(const Graph &graph) : graph(graph), inForward(graph.tensorBytes.size()) {
  std::set<std::string_view> names;
  for (int number = 0; number < std::ssize(graph.calls); ++number) {
    const Call &call = graph.calls[number];
    const bool isForward = number < graph.backwardStart;
    names.insert(call.block);
    for (const int tensor : call.makes)
      inForward[tensor] = {number, number};
    for (const auto [tensor, writer] : call.reads) {
      Span &span = inForward[tensor];
      span.first = std::max(
          {span.first, writer < graph.backwardStart ? writer : -1, isForward && !call.isOperator ? number : -1});
      span.last = isForward ? number : span.last;
    }
  }
  names.erase("");
  blocks = std::max(static_cast<int>(names.size()), 1);
}

const Schedule &Scheduler::run(const Plan &plan) {
  const std::span fates = std::span(plan.values).subspan(Plan::slotOf(graph, 0));
  schedule.isRecomputed.resize(fates.size());
  std::ranges::transform(fates, schedule.isRecomputed.begin(), [](uint8_t fate) { return fate == Fate::kRecomputed; });
  schedule.steps.clear();
  schedule.collectives.clear();
  schedule.members.clear();
  events.clear();
  placeState(plan);
  orderCalls();
  findUses();
  formGathers(plan);
  placeGathers(plan);
  formReductions(plan);
  placeReductions(plan);
  placeMoves(fates);
  std::ranges::sort(events, {}, [](const Event &event) { return std::pair(event.place, event.step.index); });
  auto next = order.begin();
  for (const Event &event : events) {
    schedule.steps.insert(schedule.steps.end(), next, order.begin() + event.place.position);
    next = order.begin() + event.place.position;
    schedule.steps.push_back(event.step);
  }
  schedule.steps.insert(schedule.steps.end(), next, order.end());
  return schedule;
}

void Scheduler::placeState(const Plan &plan) {
  schedule.places.resize(graph.segments.size());
  for (int segment = 0; segment < std::ssize(graph.segments); ++segment) {
    Places &places = schedule.places[segment];
    for (const Store store : {kWeights, kGradient, kOptimizerState})
      places.tiers[store] = static_cast<Tier>(plan.of(segment, choiceOf(store)));
    // The host can update only what it can reach.
    places.updatesOnHost =
        plan.of(segment, kUpdatesOnHost) != 0 && graph.isGpu && std::ranges::count(places.tiers, kDevice) == 0;
  }
}

void Scheduler::orderCalls() {
  order.clear();
  isRepeated.assign(graph.backwardStart, 0);
  for (int number = 0; number < std::ssize(graph.calls); ++number) {
    if (number == graph.firstUpdate)
      updatePosition = static_cast<int>(order.size());
    if (number >= graph.backwardStart)
      repeatWritersOf(graph.calls[number]);
    order.push_back({Kind::Call, number});
  }
  if (graph.firstUpdate == std::ssize(graph.calls))
    updatePosition = static_cast<int>(order.size());
}

void Scheduler::repeatWritersOf(const Call &call) {
  for (const auto [tensor, writer] : call.reads) {
    if (schedule.isRecomputed[tensor] != 0 && writer < graph.backwardStart && isRepeated[writer] == 0) {
      isRepeated[writer] = 1;
      repeatWritersOf(graph.calls[writer]);
      order.push_back({Kind::Repeat, writer});
    }
  }
}

void Scheduler::findUses() {
  for (std::vector<Span> *spans : {&forward, &backward, &gradients})
    spans->assign(graph.segments.size(), {});
  for (std::vector<int> *list : {&firstUses, &reduced, &barriers})
    list->clear();
  afterLastRead.assign(graph.segments.size(), {});
  // `extend` returns whether the use is the span's first.
  const auto extend = [](Span &span, int position) {
    const bool isFirst = span.first < 0;
    span = {isFirst ? position : span.first, position};
    return isFirst;
  };
  for (int position = 0; position < std::ssize(order); ++position) {
    const Call &call = graph.calls[order[position].index];
    const bool isBackward = position >= graph.backwardStart;
    for (const int segment : call.weights)
      if (extend((isBackward ? backward : forward)[segment], position))
        firstUses.push_back(isBackward ? ~segment : segment);
    for (const int segment : call.residents)
      afterLastRead[segment] = {position + 1, kReduction};
    for (const int segment : call.gradients)
      if (extend(gradients[segment], position))
        reduced.push_back(segment);
    if (call.isBarrier)
      barriers.push_back(position);
  }
}

int Scheduler::positionAt(int halves) const {
  const auto at = [&](int boundary) {
    if (boundary < 0)
      return 0;
    return boundary < std::ssize(boundaries) ? boundaries[boundary].place.position : static_cast<int>(order.size());
  };
  return (at(halves >> 1) + at((halves + 1) >> 1)) / 2;
}

int Scheduler::nextBarrier(int position) const {
  const auto found = std::ranges::lower_bound(barriers, position);
  return found == barriers.end() ? static_cast<int>(order.size()) : *found;
}

bool Scheduler::hasGroupOfLast(int segment) const {
  return graph.segments[schedule.members.back()].slabAxis == graph.segments[segment].slabAxis;
}

void Scheduler::addMember(int segment, bool isGather, bool isOnce, bool joins) {
  if (!joins)
    schedule.collectives.push_back({isGather, isOnce, static_cast<int>(schedule.members.size()), 0});
  ++schedule.collectives.back().memberCount;
  schedule.members.push_back(segment);
}

// Puts the gathers into buckets, and places their reshards. A bucket is waited for before the first use of any member.
void Scheduler::formGathers(const Plan &plan) {
  boundaries.clear();
  forwardGathers.resize(graph.segments.size());
  isReached.assign(graph.segments.size(), 0);
  bool wasBackward = false;
  int needed = 0;
  for (const int use : firstUses) {
    const bool isBackward = use < 0;
    const int segment = isBackward ? ~use : use;
    const Span span = (isBackward ? backward : forward)[segment];
    const bool stays = plan.of(segment, kResidency) != kForOnePass;
    if (isBackward && stays && forward[segment].first >= 0) {
      if (std::exchange(isReached[forwardGathers[segment]], 1) == 0)
        boundaries.push_back({{span.first, kGather, kLastRank}});
      continue;
    }
    const bool isOnce = plan.of(segment, kResidency) == kForTheStep;
    const bool joins = plan.of(segment, isBackward ? kJoinsInBackward : kJoinsInForward) != 0 &&
                       !schedule.collectives.empty() && wasBackward == isBackward &&
                       schedule.collectives.back().isOnce == isOnce && hasGroupOfLast(segment) &&
                       span.first <= nextBarrier(needed);
    const int member = static_cast<int>(schedule.members.size());
    addMember(segment, /*isGather=*/true, isOnce, joins);
    const int gather = static_cast<int>(schedule.collectives.size()) - 1;
    if (!joins) {
      needed = span.first;
      boundaries.push_back({{needed, kGather, gather}, gather});
    }
    if (!isBackward)
      forwardGathers[segment] = gather;
    const int last = stays ? std::max(span.last, backward[segment].last) : span.last;
    events.push_back({{last + 1, kReshard}, {Kind::Reshard, member}});
    afterLastRead[segment] = std::max(afterLastRead[segment], {needed, kReductionAfterGather});
    wasBackward = isBackward;
  }
  // A call that comes to several buckets that have stayed gathered is one boundary, and follows the waits before it.
  std::ranges::sort(boundaries, {}, &Boundary::place);
  boundaries.erase(std::ranges::unique(boundaries, {}, &Boundary::place).begin(), boundaries.end());
}

void Scheduler::placeGathers(const Plan &plan) {
  // No gather starts before `earliest`. It only moves down, so a gather that is held up is not overtaken.
  int earliest = 0;
  for (int boundary = 0; boundary < std::ssize(boundaries); ++boundary) {
    const int gather = boundaries[boundary].collective;
    if (gather < 0)
      continue;
    const int needed = boundaries[boundary].place.position;
    const bool isBackward = needed >= graph.backwardStart;
    const std::span<const int> segments = schedule.segmentsOf(schedule.collectives[gather]);
    while (nextBarrier(earliest) < needed)
      earliest = nextBarrier(earliest) + 1;
    // A segment is never held twice, so its second gather follows its reshard.
    for (const int segment : segments)
      earliest = std::max(earliest, isBackward ? forward[segment].last + 1 : 0);

    const int lead = plan.of(segments.front(), isBackward ? kLeadInBackward : kLeadInForward);
    const int halves = (2 * boundary) - lead;
    const Place start{positionAt(halves), kGather, lead == 0 ? rankBefore(boundary) : rankAfter(halves >> 1)};
    events.push_back({std::max(start, {earliest, kGather, kFirstRank}), {Kind::Start, gather}});
    events.push_back({{needed, kGather, rankAt(boundary)}, {Kind::Wait, gather}});
  }
}

// Puts the reductions into buckets, in the order in which their gradients are complete, and opens their buffers.
void Scheduler::formReductions(const Plan &plan) {
  for (int rank = 0; const int segment : reduced)
    events.push_back({{gradients[segment].first, kOpen, rank++}, {Kind::Open, segment}});
  std::ranges::sort(reduced, {}, [&](int segment) { return std::pair(gradients[segment].last, segment); });

  boundaries.clear();
  // A reduction that may update its shards comes after their last read, and the later reductions come after it.
  const bool mayUpdate = graph.firstUpdate >= 0;
  Place ready{mayUpdate ? updatePosition : 0, kReduction};
  for (const int segment : reduced) {
    ready = std::max({ready, {gradients[segment].last + 1, kReduction}, mayUpdate ? afterLastRead[segment] : ready});
    // An accumulator of the whole gradient would take more of the device than the offloaded shard.
    const auto isOffloaded = [&](int each) { return schedule.places[each].tiers[kGradient] != kDevice; };
    const bool isOnce = plan.of(segment, kReducesOnce) != 0 && !isOffloaded(segment);
    const bool joins = plan.of(segment, kJoinsReduction) != 0 && !boundaries.empty() &&
                       schedule.collectives.back().isOnce == isOnce && hasGroupOfLast(segment) &&
                       isOffloaded(schedule.members.back()) == isOffloaded(segment) &&
                       ready.position <= nextBarrier(boundaries.back().place.position);
    addMember(segment, /*isGather=*/false, isOnce, joins);
    if (joins)
      boundaries.pop_back();
    boundaries.push_back({ready, static_cast<int>(schedule.collectives.size()) - 1});
  }
}

void Scheduler::placeReductions(const Plan &plan) {
  for (int boundary = 0; boundary < std::ssize(boundaries); ++boundary) {
    const auto &[start, reduction] = boundaries[boundary];
    const int halves = (2 * boundary) + plan.of(schedule.segmentsOf(schedule.collectives[reduction]).back(), kLag);
    // The wait goes before the start of the reduction `next`, but after its own start and before any barrier.
    const int next = (halves + 1) / 2;
    const bool isAtNext = halves % 2 == 0 && next < std::ssize(boundaries);
    Place wait{positionAt(halves), isAtNext ? boundaries[next].place.phase : kReduction, rankBefore(next)};
    wait = std::min(wait, {nextBarrier(start.position), kReductionAfterGather, kLastRank});
    wait = std::max(wait, {start.position, start.phase, rankAfter(boundary)});
    events.push_back({{start.position, start.phase, rankAt(boundary)}, {Kind::Start, reduction}});
    events.push_back({wait, {Kind::Wait, reduction}});
  }
}

void Scheduler::placeMoves(std::span<const uint8_t> fates) {
  if (std::ranges::none_of(fates, [](uint8_t fate) { return Fate::tierOf(fate) != kDevice; }))
    return;
  const int end = static_cast<int>(order.size());
  firstInBackward.assign(fates.size(), -1);
  for (int position = end - 1; position >= graph.backwardStart; --position)
    for (const Call::Read &read : graph.calls[order[position].index].reads)
      firstInBackward[read.tensor] = position;

  const auto add = [&](Schedule::Collective copy, Place start, Place wait) {
    const auto number = static_cast<int>(schedule.collectives.size());
    schedule.collectives.push_back(copy);
    events.insert(events.end(), {{start, {Kind::Start, number}}, {wait, {Kind::Wait, number}}});
  };
  for (int tensor = 0; tensor < std::ssize(fates); ++tensor) {
    const Tier tier = Fate::tierOf(fates[tensor]);
    const int needed = firstInBackward[tensor];
    if (tier == kDevice || needed < 0)
      continue;
    const auto reachIn = [&](int calls) { return calls * Fate::reachOf(fates[tensor]) / (2 * blocks); };
    const auto [ready, lastRead] = inForward[tensor];
    const int stored = std::min(std::max(ready + reachIn(graph.backwardStart), lastRead) + 1, needed);
    const int loads = std::max({needed - reachIn(end - graph.backwardStart), stored, graph.backwardStart});
    add({.isGather = false, .tensor = tensor, .tier = tier}, {ready + 1, kReshard, 1}, {stored, kReshard, 2});
    add({.isGather = true, .tensor = tensor, .tier = tier}, {loads, kGather, kLastRank},
        {needed, kReductionAfterGather, kLastRank});
  }
}

} // namespace fsdpc::planner
