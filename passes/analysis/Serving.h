#pragma once

#include "dialects/fsdp/Fsdp.h"

namespace fsdpc {

/// The calls with which a rank serves the others along the axis `expert`: those on their tokens and their gradients,
/// and those that prepare its weights for them. A rank runs these even if it has no micro-batch.
llvm::DenseSet<mlir::Operation *> findServingCalls(fsdp::FuncOp function);

} // namespace fsdpc
