#ifndef FSDPC_PASSES_TD
#define FSDPC_PASSES_TD

include "passes/Options.td"

class Fsdp_Pass<string name> : Pass<"fsdp-" # name, "::mlir::ModuleOp"> {
  let dependentDialects = ["::fsdpc::fsdp::FsdpDialect"];
}

include "passes/specialize/Passes.td"
include "passes/optimize/Passes.td"
include "passes/partition/Passes.td"
include "passes/shard/Passes.td"
include "passes/schedule/Passes.td"
include "passes/verify/Passes.td"
include "passes/lower/Passes.td"

#endif
