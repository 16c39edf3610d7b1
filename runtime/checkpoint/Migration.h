#pragma once

#include <nlohmann/json_fwd.hpp>

namespace fsdpc {

/// Rewrites a manifest of version 1 as the one of version 2 that describes the same files.
void migrateFromVersion1(nlohmann::json &manifest);

} // namespace fsdpc
