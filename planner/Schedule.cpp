#include "planner/Schedule.h"

#include <algorithm>
#include <tuple>

namespace fsdpc::planner {
namespace {

using Kind = Schedule::Step::Kind;

/// The order of what stands between two calls: memory is given up before more is taken.
enum Phase : uint8_t { kReshard, kEarlierReductionsWait, kReduction, kGatherForNow, kGatherForLater, kOpen };

/// The place that is so many half turns from turn `number`.
int placeAt(const std::vector<int> &turns, int number, int halves, int end) {
  const auto at = [&](int turn) {
    if (turn < 0)
      return 0;
    return turn < std::ssize(turns) ? turns[turn] : end;
  };
  const int target = (2 * number) + halves;
  return (at(target >> 1) + at((target + 1) >> 1)) / 2;
}

} // namespace

const Schedule &Scheduler::run(const Plan &plan) {
  schedule.isRecomputed.assign(plan.values.begin() + Plan::slotOf(graph, 0), plan.values.end());
  schedule.steps.clear();
  schedule.collectives.clear();
  schedule.members.clear();
  events.clear();
  orderCalls();
  findUses();
  placeGathers(plan);
  placeReductions(plan);
  std::ranges::sort(events, {}, [](const Event &event) { return std::tuple(event.place, event.phase, event.rank); });
  auto next = order.begin();
  for (const Event &event : events) {
    schedule.steps.insert(schedule.steps.end(), next, order.begin() + event.place);
    next = order.begin() + event.place;
    schedule.steps.push_back(event.step);
  }
  schedule.steps.insert(schedule.steps.end(), next, order.end());
  return schedule;
}

void Scheduler::orderCalls() {
  order.clear();
  isRepeated.assign(graph.backwardStart, 0);
  for (int number = 0; number < std::ssize(graph.calls); ++number) {
    if (number == graph.firstUpdate)
      updatePlace = static_cast<int>(order.size());
    if (number >= graph.backwardStart)
      repeatWritersOf(graph.calls[number]);
    order.push_back({Kind::Call, number});
  }
  if (graph.firstUpdate == std::ssize(graph.calls))
    updatePlace = static_cast<int>(order.size());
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
  firstUses.clear();
  lastRead.assign(graph.segments.size(), -1);
  for (int place = 0; place < std::ssize(order); ++place) {
    const Call &call = graph.calls[order[place].index];
    const bool isBackward = place >= graph.backwardStart;
    for (const int segment : call.weights) {
      Span &span = (isBackward ? backward : forward)[segment];
      if (span.first < 0)
        firstUses.push_back(isBackward ? ~segment : segment);
      span = {span.first < 0 ? place : span.first, place};
    }
    for (const int segment : call.residents)
      lastRead[segment] = place;
    for (const int segment : call.gradients)
      gradients[segment] = {gradients[segment].first < 0 ? place : gradients[segment].first, place};
  }
}

void Scheduler::addMember(int segment, bool isGather, bool isOnce, bool joins) {
  if (!joins)
    schedule.collectives.push_back({isGather, isOnce, static_cast<int>(schedule.members.size()), 0});
  ++schedule.collectives.back().memberCount;
  schedule.members.push_back(segment);
}

// Compute takes a turn where it needs a new bucket, and where backward comes to a segment that has stayed gathered.
void Scheduler::placeGathers(const Plan &plan) {
  turns.clear();
  bool wasBackward = false;
  int needed = 0;
  for (const int use : firstUses) {
    const bool isBackward = use < 0;
    const int segment = isBackward ? ~use : use;
    const Span span = (isBackward ? backward : forward)[segment];
    const bool stays = plan.of(segment, kResidency) != kForOnePass;
    const bool isOnce = plan.of(segment, kResidency) == kForTheStep;
    const bool isThere = isBackward && stays && forward[segment].first >= 0;
    const bool joins = plan.of(segment, isBackward ? kJoinsInBackward : kJoinsInForward) != 0 &&
                       !schedule.collectives.empty() && wasBackward == isBackward &&
                       schedule.collectives.back().isOnce == isOnce;
    if ((isThere || !joins) && (turns.empty() || turns.back() != span.first))
      turns.push_back(span.first);
    if (isThere)
      continue;
    if (!joins) {
      const int number = static_cast<int>(schedule.collectives.size());
      const int lead = plan.of(segment, isBackward ? kLeadInBackward : kLeadInForward);
      const int start = placeAt(turns, static_cast<int>(turns.size()) - 1, -lead, 0);
      needed = span.first;
      events.push_back({start, start == needed ? kGatherForNow : kGatherForLater, number, {Kind::Start, number}});
      events.push_back({needed, kGatherForNow, static_cast<int>(firstUses.size()) + number, {Kind::Wait, number}});
    }
    const int member = static_cast<int>(schedule.members.size());
    const int last = stays ? std::max(span.last, backward[segment].last) : span.last;
    events.push_back({last + 1, kReshard, member, {Kind::Reshard, member}});
    addMember(segment, /*isGather=*/true, isOnce, joins);
    lastRead[segment] = needed;
    wasBackward = isBackward;
  }
}

void Scheduler::placeReductions(const Plan &plan) {
  // A reduction that may update its shards comes after their last read.
  const auto readyAt = [&](int segment) {
    const int written = gradients[segment].last + 1;
    return graph.firstUpdate < 0 ? written : std::max({written, updatePlace, lastRead[segment] + 1});
  };
  firstUses.clear();
  for (int segment = 0; segment < std::ssize(gradients); ++segment) {
    if (gradients[segment].first >= 0) {
      firstUses.push_back(segment);
      events.push_back({gradients[segment].first, kOpen, segment, {Kind::Open, segment}});
    }
  }
  std::ranges::sort(firstUses, {}, [&](int segment) { return std::pair(readyAt(segment), segment); });

  const int first = static_cast<int>(schedule.collectives.size());
  turns.clear();
  for (const int segment : firstUses) {
    const bool isOnce = plan.of(segment, kReducesOnce) != 0;
    const bool joins =
        plan.of(segment, kJoinsReduction) != 0 && !turns.empty() && schedule.collectives.back().isOnce == isOnce;
    addMember(segment, /*isGather=*/false, isOnce, joins);
    (joins ? turns.back() : turns.emplace_back()) = readyAt(segment);
  }
  for (int turn = 0; turn < std::ssize(turns); ++turn) {
    const int number = first + turn;
    const int lag = plan.of(schedule.segmentsOf(schedule.collectives[number]).back(), kLag);
    const int end = placeAt(turns, turn, lag, static_cast<int>(order.size()));
    events.push_back({turns[turn], kReduction, 2 * number, {Kind::Start, number}});
    events.push_back(
        {end, end == turns[turn] ? kReduction : kEarlierReductionsWait, (2 * number) + 1, {Kind::Wait, number}});
  }
}

} // namespace fsdpc::planner
