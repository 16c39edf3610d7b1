#include "planner/Search.h"

#include <map>

namespace fsdpc::planner {
namespace {

/// Prices are shares of the default step's time, for all of its arena.
constexpr double kLowestPrice = 1.0 / 64;
constexpr double kHighestPrice = 4096;
/// Memory within the limit is not quite free, so that none is spent on a gain that no one would notice.
constexpr double kPriceWithinLimit = 0.001;
/// Other tiers cost more, so that what fits stays on the device even where its copies would be hidden.
constexpr double kPriceOfOffloading = 10 * kPriceWithinLimit;

/// A search restarts until it has spent the first effort, and tries single decisions until it has spent the second.
constexpr int64_t kEffortForRestarts = 20'000'000;
constexpr int64_t kEffortForSingleMoves = 200'000'000;
constexpr int kMaxRestarts = 150;
/// Placing buffers takes quadratic time. Up to this many steps, it is cheap enough for every promising plan.
constexpr size_t kFewSteps = 128;

} // namespace

// NOLINTNEXTLINE(bugprone-random-generator-seed): every rank must draw the same numbers.
Search::Search(const Graph &graph, const Machine &machine, const Space &space, Effort kind)
    : graph(graph), space(space), scheduler(graph), simulator(graph, machine), arena(graph) {
  for (const Segment &segment : graph.segments)
    for (const Segment::Movable &store : segment.movable)
      movable += !space.offloading.tiers.empty() || segment.declared != Places() ? store.bytes : 0;
  baseline = evaluate(space.start);
  baseline = {std::max(baseline.seconds, 1e-12), std::max<int64_t>(baseline.peakBytes, 1)};
  findMoves(kind);
  if (kind == Effort::Thorough)
    findSmallest();
}

void Search::findMoves(Effort kind) {
  std::map<std::string, std::vector<const Decision *>> families;
  for (const Decision &decision : space.decisions)
    families[decision.family].push_back(&decision);
  for (const auto &[name, members] : families) {
    std::map<uint8_t, std::vector<int>> slotsByValue;
    for (const Decision *decision : members)
      for (const uint8_t value : decision->options)
        slotsByValue[value].push_back(decision->slot);
    for (const auto &[value, slots] : slotsByValue) {
      const auto half = slots.begin() + (std::ssize(slots) / 2);
      if (slots.size() > 1 || kind == Effort::Rough)
        moves.push_back({slots, value});
      if (slots.size() > 3)
        moves.insert(moves.end(), {{{slots.begin(), half}, value}, {{half, slots.end()}, value}});
    }
  }
  familyMoves = moves.size();
  if (kind == Effort::Rough)
    return;
  for (const Decision &decision : space.decisions)
    for (const uint8_t value : decision.options)
      moves.push_back({{decision.slot}, value});
}

Search::Score Search::evaluate(const Plan &plan) {
  const Schedule &schedule = scheduler.run(plan);
  effort += std::ssize(schedule.steps);
  arena.follow(schedule);
  Score score{simulator.stepSeconds(schedule)};
  const Offloaded &offloaded = arena.getOffloaded();
  const int64_t staying = stayingBytes();
  score.offloadedBytes = offloaded.inTier(kHost) + offloaded.inTier(kDisk);
  score.hostExcess = std::max<int64_t>(offloaded.inTier(kHost) - space.offloading.hostBytes, 0);
  // State that stays shares the device with the other functions' arena too.
  score.peakBytes = movable > 0 ? staying + offloaded.footprint.otherArena : 0;
  int64_t excess = 0;
  for (const int64_t bytes : arena.liveBytes()) {
    score.peakBytes = std::max(score.peakBytes, staying + bytes);
    excess += std::max<int64_t>(staying + bytes - limitBytes, 0);
  }
  score.meanExcess = static_cast<double>(excess) / static_cast<double>(graph.calls.size() + 1);
  if (schedule.steps.size() <= kFewSteps)
    consider(plan, score);
  return score;
}

int64_t Search::stayingBytes() const {
  return movable + arena.getOffloaded().footprint.fixed() - graph.footprint.fixed();
}

double Search::valueOf(double seconds, int64_t bytes, int64_t offloadedBytes) const {
  return (seconds / baseline.seconds) + (((kPriceWithinLimit * static_cast<double>(bytes)) +
                                          (kPriceOfOffloading * static_cast<double>(offloadedBytes))) /
                                         static_cast<double>(baseline.peakBytes));
}

double Search::costOf(const Score &score, double price) const {
  // No saving on the device makes up for memory that the host lacks.
  constexpr double kPriceOfHostExcess = 16 * kHighestPrice;
  const double excess = static_cast<double>(std::max<int64_t>(score.peakBytes - limitBytes, 0)) + score.meanExcess;
  return valueOf(score.seconds, score.peakBytes, score.offloadedBytes) +
         (((price * excess) + (kPriceOfHostExcess * static_cast<double>(score.hostExcess))) /
          static_cast<double>(baseline.peakBytes));
}

Search::Score Search::descend(Plan &plan, double price, int passes) {
  constexpr double kMinGain = 1e-9;
  Score score = evaluate(plan);
  Plan next = plan;
  for (bool hasMoved = true; hasMoved && passes-- > 0;) {
    hasMoved = false;
    for (size_t number = 0; number < (effort < kEffortForSingleMoves ? moves.size() : familyMoves); ++number) {
      for (const int slot : moves[number].slots)
        next.values[slot] = moves[number].value;
      if (next == plan)
        continue;
      if (const Score tried = evaluate(next); costOf(tried, price) < costOf(score, price) - kMinGain) {
        plan = next;
        score = tried;
        hasMoved = true;
      }
      next = plan;
    }
  }
  return score;
}

int64_t Search::consider(const Plan &plan, const Score &score) {
  // While the smallest is sought, nothing is allowed.
  const bool seeksSmallest = allowedBytes == 0;
  const auto beats = [&](int64_t bytes) {
    if (seeksSmallest)
      return std::pair(bytes, score.seconds) < std::pair(best.bytes, best.seconds);
    return bytes <= allowedBytes &&
           valueOf(score.seconds, bytes, score.offloadedBytes) < valueOf(best.seconds, best.bytes, best.offloadedBytes);
  };
  if (score.hostExcess > 0 || !beats(score.peakBytes))
    return 0;
  const int64_t bytes = stayingBytes() + arena.placedBytes();
  if (beats(bytes))
    best = {plan, score.seconds, bytes, score.offloadedBytes};
  return bytes;
}

void Search::findSmallest() {
  constexpr int kMaxAttempts = 8;
  Plan plan = space.start;
  const Score first = evaluate(plan);
  best = {plan, first.seconds, stayingBytes() + arena.placedBytes(), first.offloadedBytes};
  // First all memory counts, then only what is near the peak.
  for (int attempt = 0; attempt < kMaxAttempts; ++attempt) {
    const int64_t before = best.bytes;
    const int64_t peak = descend(plan, kHighestPrice, 3).peakBytes;
    consider(plan, evaluate(plan));
    if (attempt > 1 && best.bytes == before)
      break;
    limitBytes = peak - (peak >> (attempt + 3));
  }
  for (int restart = 0; restart < kMaxRestarts && effort < kEffortForRestarts / 4 && !moves.empty(); ++restart) {
    plan = shaken(best.plan);
    limitBytes = best.bytes - (best.bytes >> (1 + (restart % 6)));
    descend(plan, kHighestPrice, 3);
    consider(plan, evaluate(plan));
  }
  smallestFound = best;
}

void Search::settle(Plan plan, double price) {
  constexpr int kMaxTightenings = 6;
  limitBytes = allowedBytes;
  for (int attempt = 0; attempt < kMaxTightenings; ++attempt) {
    while (descend(plan, price, 1).peakBytes > limitBytes && price < kHighestPrice)
      price *= price < 1 ? 2 : 8;
    const Score score = descend(plan, kHighestPrice, 2);
    const int64_t bytes = consider(plan, evaluate(plan));
    if (bytes <= allowedBytes)
      return;
    limitBytes = std::min(limitBytes, score.peakBytes) - std::max(bytes - allowedBytes, allowedBytes >> (9 - attempt));
    price = std::min(price, 1.0);
  }
}

void Search::makeRandomMove(Plan &plan) {
  const Move &move = moves[random() % moves.size()];
  for (const int slot : move.slots)
    plan.values[slot] = move.value;
}

Plan Search::shaken(Plan plan) {
  for (auto count = 1 + (random() % 6); count > 0; --count)
    makeRandomMove(plan);
  return plan;
}

void Search::anneal() {
  constexpr int kMoves = 4000;
  constexpr double kHottest = 0.03;
  limitBytes = allowedBytes;
  for (const double price : {0.5, 2.0, 8.0, 1.0, 4.0, 16.0}) {
    Plan plan = best.plan;
    double cost = costOf(evaluate(plan), price);
    for (int left = kMoves; left > 0; --left) {
      Plan next = plan;
      for (auto count = 1 + (random() % 2); count > 0; --count)
        makeRandomMove(next);
      const double tolerance = kHottest * left / kMoves * static_cast<double>(random() % 64) / 32;
      if (const double tried = costOf(evaluate(next), price); tried < cost + tolerance)
        std::tie(plan, cost) = std::pair(std::move(next), tried);
    }
  }
}

Found Search::roughlyWithin(int64_t bytes) {
  constexpr int64_t kBytesPerHole = 50;
  limitBytes = bytes - (bytes / (kBytesPerHole + 1)) - 1;
  Plan plan = space.start;
  double price = kLowestPrice;
  while (descend(plan, price, 1).peakBytes > limitBytes && price < kHighestPrice)
    price *= price < 1 ? 4 : 64;
  const Score score = descend(plan, kHighestPrice, 1);
  return {plan, score.seconds,
          score.hostExcess > 0 ? bytes + score.hostExcess : score.peakBytes + (score.peakBytes / kBytesPerHole),
          score.offloadedBytes};
}

Found Search::fastestWithin(int64_t bytes) {
  allowedBytes = std::max<int64_t>(bytes, 1);
  best = smallestFound;
  effort = 0;
  consider(space.start, evaluate(space.start));
  settle(space.start, kLowestPrice);
  // Near the smallest budget, the way down may end above the limit.
  if (best.plan == smallestFound.plan || effort < kEffortForRestarts)
    settle(smallestFound.plan, kHighestPrice);
  for (int restart = 0; restart < kMaxRestarts && effort < kEffortForRestarts && !moves.empty(); ++restart) {
    const double price = kLowestPrice * static_cast<double>(1U << (random() % 12));
    settle(shaken(best.plan), price);
  }
  if (!moves.empty() && scheduler.run(best.plan).steps.size() <= kFewSteps)
    anneal();
  return best;
}

} // namespace fsdpc::planner
