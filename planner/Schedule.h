#pragma once

#include "planner/Plan.h"

#include <span>

namespace fsdpc::planner {

/// A micro-batch as a straight line of steps, one for each op that matters to time or memory.
struct Schedule {
  struct Step {
    enum class Kind : uint8_t {
      /// These two name a call.
      Call,
      Repeat,
      /// The start of a segment's gradient buffer.
      Open,
      /// These two name a collective.
      Start,
      Wait,
      /// It names an entry of `members`.
      Reshard,
    };
    Kind kind = Kind::Call;
    int index = 0;
  };

  struct Collective {
    bool isGather = true;
    /// In a step, and not in each micro-batch.
    bool isOnce = false;
    int firstMember = 0;
    int memberCount = 0;
  };

  std::span<const int> segmentsOf(const Collective &collective) const {
    return std::span(members).subspan(collective.firstMember, collective.memberCount);
  }

  std::vector<Step> steps;
  std::vector<Collective> collectives;
  /// The segments of each collective, one after another.
  std::vector<int> members;
  /// For each tensor: whether backward reads a second copy, which a repeated call makes.
  std::vector<uint8_t> isRecomputed;
};

/// Turns plans into schedules. It keeps its memory from one to the next, since a search asks for many.
class Scheduler {
public:
  explicit Scheduler(const Graph &graph) : graph(graph) {}

  /// Valid until the next call.
  const Schedule &run(const Plan &plan);

private:
  /// Places in `order`. Both are inclusive, and -1 if nothing is there.
  struct Span {
    int first = -1;
    int last = -1;
  };
  /// A step that goes before a place in `order`.
  struct Event {
    int place;
    int phase;
    int rank;
    Schedule::Step step;
  };

  void orderCalls();
  void repeatWritersOf(const Call &call);
  void findUses();
  void placeGathers(const Plan &plan);
  void placeReductions(const Plan &plan);
  void addMember(int segment, bool isGather, bool isOnce, bool joins);

  const Graph &graph;
  Schedule schedule;
  std::vector<Schedule::Step> order;
  std::vector<uint8_t> isRepeated;
  int updatePlace = 0;
  /// By segment.
  std::vector<Span> forward;
  std::vector<Span> backward;
  std::vector<Span> gradients;
  /// The last place that needs its stored weights: for a gather, or in a call.
  std::vector<int> lastRead;
  /// Segments by their first use in each pass.
  std::vector<int> firstUses;
  std::vector<int> turns;
  std::vector<Event> events;
};

} // namespace fsdpc::planner
