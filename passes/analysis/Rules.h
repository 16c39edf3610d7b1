#pragma once

#include "passes/analysis/Layout.h"

namespace fsdpc {

/// The state that holds the float32 values of a parameter that is stored in 16 bits.
inline constexpr llvm::StringLiteral kMasterKey = "master";

/// Whether an op of a rule takes or yields a tensor. The others are the host's.
bool isOnTensors(mlir::Operation *op);
/// Whether such ops are still in the rule, and not yet in a kernel or in functions.
bool hasWorkOnTensors(fsdp::RuleOp rule);
/// Whether functions do the work of some rule, which a reduction therefore cannot apply.
bool hasRulesWithoutKernel(mlir::ModuleOp module);

/// Checks that the rules and the state are as `--fsdp-complete-rules` leaves them.
mlir::LogicalResult verifyRulesComplete(mlir::ModuleOp module, const Layout &layout);

/// Whether a function that an update invokes changes this argument.
bool writesArgument(fsdp::FuncOp function, unsigned number);

} // namespace fsdpc
