#pragma once

// What a call costs at the largest batch, by what the runtime's kernels and ATen's do.

#include "dialects/fsdp/Fsdp.h"
#include "planner/Graph.h"
#include "planner/Machine.h"

namespace fsdpc {

planner::Work workOf(compute::CallOp call, const compute::Bounds &bounds, bool isGpu);

/// An upper estimate of the temporaries that a call holds at once, outside the arena.
int64_t workspaceOf(compute::CallOp call, const compute::Bounds &bounds, const planner::Machine &machine);

/// `op` is an `fsdp.shuffle` or an `fsdp.dispatch`.
planner::Shuffle describeShuffle(fsdp::Asynchronous op, const compute::Bounds &bounds);

} // namespace fsdpc
