#pragma once

// Rewrites of the calls that only compute a parameter's gradient, which nothing else in a micro-batch waits for.

#include "dialects/fsdp/Fsdp.h"

namespace fsdpc {

/// Takes a gradient from the float32 sum that it is, where it would be rounded to bf16 and widened again.
void skipRoundings(fsdp::FuncOp function);

/// Whether the op is a matmul whose result is a gradient, and nothing else.
bool computesOnlyGradient(mlir::Operation *op);

/// Moves an op down to just after `place`, and with it the users that it passes.
void sinkAfter(mlir::Operation *op, mlir::Operation *place);

} // namespace fsdpc
