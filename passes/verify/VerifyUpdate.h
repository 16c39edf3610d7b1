#pragma once

#include "passes/analysis/Layout.h"

namespace fsdpc {

/// Checks the scale, the clipping and the rules' work of every function that ends a step.
mlir::LogicalResult verifyUpdate(mlir::ModuleOp module, const Layout &layout);

} // namespace fsdpc
