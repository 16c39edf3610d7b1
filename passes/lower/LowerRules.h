#pragma once

#include "passes/lower/LlvmBuilder.h"
#include "passes/lower/Manifest.h"

namespace fsdpc {

/// Adds a rule to the manifest, and builds the `fsdpc_rule` that does its arithmetic on the host.
mlir::FailureOr<mlir::LLVM::LLVMFuncOp> lowerRule(LlvmBuilder &builder, Manifest &manifest, fsdp::RuleOp rule);

} // namespace fsdpc
