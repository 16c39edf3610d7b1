#pragma once

#include "compiler/Pipeline.h"
#include "planner/Alternatives.h"

namespace fsdpc {

/// Reads the model anew into a context of its own, with the variant and the frozen parameters to choose for. It is
/// called from several threads at once.
using ModelReader = llvm::function_ref<mlir::OwningOpRef<mlir::ModuleOp>(mlir::MLIRContext &)>;

/// Replaces the mesh "auto" in `options` by the one with the shortest simulated step, and gives them the machine's
/// memory as a budget if they have none. Under full_shard it chooses the replicas too.
///
/// It returns what it has compared, with the winner first. The result is the same for any number of threads.
llvm::Expected<std::vector<planner::Alternative>> chooseMesh(mlir::ModuleOp model, ModelReader read,
                                                             PipelineOptions &options);

} // namespace fsdpc
