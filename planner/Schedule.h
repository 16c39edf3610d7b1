#pragma once

#include "planner/Plan.h"

#include <span>

namespace fsdpc::planner {

/// A function as a straight line of steps, one for each op that matters to time or memory.
struct Schedule {
  struct Step {
    enum class Kind : uint8_t {
      /// The index of these two steps is a call's.
      Call,
      Repeat,
      /// A gradient buffer comes alive. The index is its segment's.
      Open,
      /// The index of these two steps is a collective's.
      Start,
      Wait,
      /// The index is that of an entry of `members`.
      Reshard,
    };
    Kind kind = Kind::Call;
    int index = 0;
  };

  /// A bucket's gather or reduction. Or, with a `tensor`, a copy of that activation: on the stream of the reductions
  /// into its tier, and on that of the gathers back.
  struct Collective {
    bool isGather = true;
    /// Whether the collective runs once in a training step, and not in each micro-batch.
    bool isOnce = false;
    int firstMember = 0;
    int memberCount = 0;
    int tensor = -1;
    Tier tier = kDevice;

    bool isMove() const { return tensor >= 0; }
  };

  std::span<const int> segmentsOf(const Collective &collective) const {
    return std::span(members).subspan(collective.firstMember, collective.memberCount);
  }

  std::vector<Step> steps;
  std::vector<Collective> collectives;
  /// The segments of each collective, one collective after another.
  std::vector<int> members;
  /// For each tensor: whether backward reads a second copy, which a repeated call makes.
  std::vector<uint8_t> isRecomputed;
  /// By segment.
  std::vector<Places> places;
};

/// The plan that has a schedule's reshards and buckets, and no overlap.
Plan serialPlanOf(const Graph &graph, const Schedule &schedule);

/// Turns plans into schedules. A scheduler reuses its memory, since a search asks for many schedules.
class Scheduler {
public:
  explicit Scheduler(const Graph &graph);

  /// The result is valid until the next run.
  const Schedule &run(const Plan &plan);

private:
  /// The steps between two calls come in this order, so that memory is given up before more is taken. A reduction
  /// that applies the update may have to follow the wait for its segment's gather.
  enum Phase : uint8_t { kReshard, kReduction, kOpen, kGather, kReductionAfterGather };
  /// Where a step goes: before `order[position]`, and there by its phase and then its rank.
  struct Place {
    int position = 0;
    Phase phase = kReshard;
    int rank = 0;

    auto operator<=>(const Place &) const = default;
  };
  struct Event {
    Place place;
    Schedule::Step step;
  };
  /// A range of positions in `order`. Both ends are inclusive, and -1 if the range is empty.
  struct Span {
    int first = -1;
    int last = -1;
  };
  /// Where compute moves on to another bucket. Leads and lags are counted in these.
  struct Boundary {
    Place place;
    /// The gather that is waited for here, or the reduction that starts. It is -1 where backward comes to a bucket
    /// that has stayed gathered.
    int collective = -1;
  };

  void placeState(const Plan &plan);
  void orderCalls();
  void repeatWritersOf(const Call &call);
  void findUses();
  void formGathers(const Plan &plan);
  void placeGathers(const Plan &plan);
  void formReductions(const Plan &plan);
  void placeReductions(const Plan &plan);
  void placeMoves(std::span<const uint8_t> fates);
  /// Whether a segment is sharded over the same ranks as the last member of a bucket.
  bool hasGroupOfLast(int segment) const;
  void addMember(int segment, bool isGather, bool isOnce, bool joins);
  /// The position that lies `halves` half buckets after the first boundary, within the calls.
  int positionAt(int halves) const;
  /// The position of the first barrier from `position` on, or the end of `order`.
  int nextBarrier(int position) const;

  const Graph &graph;
  Schedule schedule;
  /// The calls and their repeats.
  std::vector<Schedule::Step> order;
  std::vector<uint8_t> isRepeated;
  /// The position of the graph's `firstUpdate`, and those of its barriers.
  int updatePosition = 0;
  std::vector<int> barriers;
  /// By segment, the uses of its gathered weights in each pass, and of its gradient buffer.
  std::vector<Span> forward;
  std::vector<Span> backward;
  std::vector<Span> gradients;
  /// By segment, the first place at which no gather or call needs its stored weights any more.
  std::vector<Place> afterLastRead;
  /// The segments in the order of their first use in each pass. Those of backward are complemented.
  std::vector<int> firstUses;
  /// The segments that have a gradient buffer.
  std::vector<int> reduced;
  /// By segment, its gather in forward; and by gather, whether backward has come to a segment that it left gathered.
  std::vector<int> forwardGathers;
  std::vector<uint8_t> isReached;
  /// By tensor: from the call after which a copy may read it, to its last use in forward. And its first in backward.
  std::vector<Span> inForward;
  std::vector<int> firstInBackward;
  /// The number of blocks that forward runs, and at least 1.
  int blocks = 1;
  std::vector<Boundary> boundaries;
  std::vector<Event> events;
};

} // namespace fsdpc::planner
