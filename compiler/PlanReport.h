#pragma once

#include "compiler/Pipeline.h"
#include "planner/Alternatives.h"

namespace fsdpc {

/// Where to describe a plan. Paths that are empty are not written, and "-" is the standard output.
struct ReportRequest {
  bool showsTable = false;
  std::string json;
  std::string page;
  /// A profile's trace, to show beside the prediction.
  std::string trace;

  bool isEmpty() const { return !showsTable && json.empty() && page.empty(); }
};

/// Simulates a scheduled program. `model` names it.
llvm::Error reportPlan(mlir::ModuleOp module, llvm::StringRef model, const PipelineOptions &options,
                       const ReportRequest &request, llvm::ArrayRef<planner::Alternative> alternatives);

} // namespace fsdpc
