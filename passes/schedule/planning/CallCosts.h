#pragma once

// What a call costs at the largest batch, by what the runtime's kernels and ATen's do.

#include "dialects/compute/Bounds.h"
#include "planner/Graph.h"
#include "planner/Machine.h"

namespace fsdpc {

planner::Work workOf(compute::CallOp call, const compute::Bounds &bounds, bool isGpu);

/// An upper estimate of the temporaries that a call holds at once, outside the arena.
int64_t workspaceOf(compute::CallOp call, const compute::Bounds &bounds, const planner::Machine &machine);

} // namespace fsdpc
