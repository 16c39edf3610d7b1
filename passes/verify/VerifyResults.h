#pragma once

#include "dialects/fsdp/Fsdp.h"

namespace fsdpc {

/// Checks that functions can write their results in place, and that a separate forward and backward fit each other.
mlir::LogicalResult verifyResults(mlir::ModuleOp module);

} // namespace fsdpc
