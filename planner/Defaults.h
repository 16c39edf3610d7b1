#pragma once

// The rules that give a program its plan when it has no budget, and from which a search starts. They look only at the
// order of the calls and the sizes of the segments, so ranks on different machines get the same program.

#include "planner/Plan.h"

namespace fsdpc::planner {

struct Defaults {
  bool reshardsAfterForward = true;
  unsigned prefetch = 1;
  int64_t bucketBytes = 0;
};

/// Reshards a segment after forward if that is allowed, and another segment is gathered before backward needs it.
/// Otherwise the reshard would free memory that nothing needs.
void chooseReshards(const Graph &graph, bool reshardsAfterForward, Plan &plan);

/// Joins neighbouring collectives of one pass into buckets of at most `bucketBytes`. The plan's reshards decide which
/// segments backward gathers, so they are chosen first.
void chooseBuckets(const Graph &graph, int64_t bucketBytes, Plan &plan);

/// Starts each gather `prefetch` buckets ahead, and waits for each reduction when the next one starts.
void chooseOverlap(const Graph &graph, unsigned prefetch, Plan &plan);

/// Applies all three rules.
Plan defaultPlan(const Graph &graph, const Defaults &defaults);

/// Which calls use each segment.
struct SegmentUses {
  struct Ranges {
    /// By segment, the first and the last call that uses it, or -1.
    std::vector<int> first;
    std::vector<int> last;
    /// The segments that are used, in the order of their collectives.
    std::vector<int> order = {};

    bool has(int segment) const { return first[segment] >= 0; }
  };

  explicit SegmentUses(const Graph &graph);

  /// The uses of the gathered weights in each pass, and those of the gradient buffers.
  Ranges forward;
  Ranges backward;
  Ranges gradients;
};

} // namespace fsdpc::planner
