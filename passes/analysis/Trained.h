#pragma once

#include "dialects/fsdp/Fsdp.h"

namespace fsdpc {

/// The parameters that the program updates: those that are not frozen, and get a gradient.
llvm::SmallVector<fsdp::ParameterOp> findTrained(mlir::ModuleOp module);
/// Those of them that are in a group of Muon, and not empty.
llvm::SmallVector<fsdp::ParameterOp> findTrainedByMuon(mlir::ModuleOp module);

} // namespace fsdpc
