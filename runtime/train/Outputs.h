#pragma once

#include "runtime/state/State.h"
#include "runtime/train/Options.h"

namespace fsdpc {

/// Refuses outputs that would destroy an input or a file of another kind, or fail only when the run is over.
void checkOutputs(const Options &options, const State &state, bool hasFrozenModelInWeights);

} // namespace fsdpc
