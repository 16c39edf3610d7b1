#pragma once

#include "runtime/comm/Agreement.h"
#include "runtime/state/Program.h"

namespace fsdpc {

/// What makes a program the one that it is, in the user's terms, with causes before their effects.
std::vector<Fact> factsOf(const Program &program);
std::vector<Fact> factsOf(const StepSettings &settings);

} // namespace fsdpc
