#pragma once

#include "compiler/Link.h"
#include "compiler/Pipeline.h"
#include "compiler/PlanReport.h"

namespace fsdpc {

struct CompileRequest {
  /// The path of an exported model.
  std::string input;
  std::string output;
  OutputKind kind = OutputKind::Executable;
  RuntimePlace runtime;
  std::string cpuArch = "native";
  /// The rules as `--fsdp-freeze` takes them. Each step at which one starts gets a program of its own.
  llvm::SmallVector<std::string> freezeRules;
  PipelineOptions pipeline;
  /// The report describes the first step's program.
  ReportRequest report;
  /// Whether to stop before any code is emitted.
  bool isPlanOnly = false;
  /// Whether only to print, as JSON, what the mesh "auto" compares.
  bool printsMeshes = false;
  /// What that has printed earlier, for the report of the winner.
  std::string alternatives;
};

/// Diagnostics about the model go to stderr.
llvm::Error compile(CompileRequest request);

} // namespace fsdpc
