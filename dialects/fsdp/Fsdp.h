#pragma once

#include "dialects/compute/Compute.h"
#include "mlir/IR/SymbolTable.h"

#include "dialects/fsdp/FsdpDialect.h.inc"
#include "dialects/fsdp/FsdpEnums.h.inc"
#include "dialects/fsdp/FsdpInterfaces.h.inc"

#define GET_TYPEDEF_CLASSES
#include "dialects/fsdp/FsdpTypes.h.inc"
#define GET_OP_CLASSES
#include "dialects/fsdp/FsdpOps.h.inc"

namespace fsdpc::fsdp {

/// The newest version of the exported format. Every older one is read too.
inline constexpr int64_t kFormatVersion = 1;

/// The settings of an optimizer group, in the order that the runtime takes them.
inline constexpr std::array<llvm::StringLiteral, 5> kGroupSettings = {"lr", "beta1", "beta2", "eps", "weight_decay"};

/// The all-gather whose wait yields `whole`, or null.
AllGatherOp getGatherOf(mlir::Value whole);

/// The segment of which `whole` is the gathered copy, the resident copy or the gradient buffer, or null.
mlir::FlatSymbolRefAttr getSegmentOf(mlir::Value whole);

/// The module's first op of a kind, or null.
template <typename OpT> OpT findDeclaration(mlir::ModuleOp module) {
  auto ops = module.getOps<OpT>();
  return ops.empty() ? OpT() : *ops.begin();
}

} // namespace fsdpc::fsdp
