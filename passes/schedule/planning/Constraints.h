#pragma once

#include "passes/schedule/planning/Step.h"
#include "planner/Space.h"

namespace fsdpc {

/// The plans for a step that keep the user's pins and places. Without a setting, nothing is offloaded.
llvm::Expected<planner::Space> findSpace(Step &step, const PlanScheduleOptions &options,
                                         const std::optional<Setting> &setting);

} // namespace fsdpc
