#pragma once

#include "planner/Costs.h"
#include "planner/Schedule.h"

namespace fsdpc::planner {

/// Where a micro-batch stands in its step, and how many of the step's micro-batches stand likewise.
struct MicroBatch {
  bool isFirst = true;
  bool isLast = true;
  int64_t count = 1;
};
/// The first, the middle and the last micro-batches of a step, as far as it has them.
std::vector<MicroBatch> microBatchesOf(int64_t count);

struct Interval {
  double begin = 0;
  double end = 0;
};

/// The times of one micro-batch, in seconds from its start.
struct Timeline {
  /// A wait lasts while compute stands still.
  std::vector<Interval> steps;
  /// An interval is empty if its collective has nothing to do in this micro-batch.
  std::vector<Interval> collectives;
  /// The time of all collectives, if each had the link to itself.
  double communicationSeconds = 0;
};

/// Runs schedules on the cost model.
///
/// Each of the two streams of collectives works through its queue in order. They share the link and the disk evenly,
/// and compute goes on with what they leave of the processor.
class Simulator {
public:
  Simulator(const Graph &graph, const Machine &machine) : graph(graph), costs(graph, machine) {}

  double stepSeconds(const Schedule &schedule);
  Timeline timelineOf(const Schedule &schedule, MicroBatch microBatch);
  /// What the offloaded state adds to the function that ends a step.
  double offloadedEndingSeconds(const Schedule &schedule) const;
  const Costs &getCosts() const { return costs; }

private:
  enum class Resource : uint8_t { None, Link, Disk };
  /// A part of a collective.
  struct Task {
    int collective;
    double seconds;
    double computeShare;
    Resource resource;
  };
  struct Queue {
    std::vector<Task> tasks;
    size_t next = 0;

    Task *front() { return next < tasks.size() ? &tasks[next] : nullptr; }
  };
  /// A step that is no call, and the compute since the one before.
  struct Stop {
    double computeSeconds;
    Schedule::Step step;
  };

  void reset(const Schedule &schedule);
  void take(const Schedule &schedule, Schedule::Step step, MicroBatch microBatch);
  void start(const Schedule &schedule, int number, MicroBatch microBatch);
  void add(const Schedule &schedule, const Task &task);
  void addCopy(const Schedule &schedule, int number, Tier tier, double readBytes, double writtenBytes);
  /// Adds what a bucket reads from other tiers and writes to them.
  void addCopies(const Schedule &schedule, int number, MicroBatch microBatch);
  /// Lets time pass until compute has done so much, or a task has ended. Returns what compute has left.
  double advance(double computeSeconds);
  void compute(double seconds);

  const Graph &graph;
  Costs costs;
  double now = 0;
  std::array<Queue, 2> queues;
  std::vector<int> tasksLeft;
  std::vector<Stop> stops;
  Timeline *timeline = nullptr;
};

} // namespace fsdpc::planner
