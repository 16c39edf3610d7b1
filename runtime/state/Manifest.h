#pragma once

// The runtime's view of the schema, whose names it uses as its own.

#include "runtime/support/Dtype.h"
#include "schema/Manifest.h"

namespace fsdpc {

using namespace schema;

Manifest parseManifest(std::string_view text);

/// JSON, as `fsdpc_trainer_step` takes it.
StepSettings parseSettings(std::string_view text);
std::string formatSettings(const std::vector<GroupSettings> &groups);
/// As JSON spells it.
std::string formatSetting(const Setting &setting);

} // namespace fsdpc
