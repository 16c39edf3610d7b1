#pragma once

#include "dialects/fsdp/Fsdp.h"

namespace fsdpc {

/// The parameters that the program updates: those that are not frozen, and get a gradient.
llvm::SmallVector<fsdp::ParameterOp> findTrained(mlir::ModuleOp module);

} // namespace fsdpc
