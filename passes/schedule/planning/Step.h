#pragma once

// Between a scheduled program and the planner's view of it.

#include "dialects/fsdp/Fsdp.h"
#include "planner/Machine.h"
#include "planner/Schedule.h"

namespace fsdpc {

/// What a plan is made for.
struct Setting {
  planner::Machine machine;
  int64_t microBatches = 1;
  /// In place of the estimate.
  std::optional<int64_t> workspaceBytes;

  /// From the options of `--fsdp-plan-schedule`.
  static llvm::Expected<Setting> parse(llvm::StringRef machine, bool isGpu, int64_t microBatches, int64_t threads,
                                       llvm::StringRef workspace);
};

struct Step {
  /// The module must be sharded, and hold one variant.
  static llvm::Expected<Step> read(mlir::ModuleOp module, const Setting &setting);

  /// Replaces the function's ops with those of another schedule for the graph, which then describes it no more.
  void rewrite(const planner::Schedule &other);

  fsdp::FuncOp function;
  planner::Graph graph;
  planner::Schedule schedule;
  /// By the graph's numbers.
  std::vector<mlir::Operation *> calls;
  std::vector<fsdp::SegmentOp> segments;
  std::vector<mlir::Type> gatheredTypes;
  /// Each value that has storage in the arena, and is a call's.
  llvm::DenseMap<mlir::Value, int> tensors;
};

/// Adds what lies outside `micro_batch` to a step that has been read: the state, the workspace and the update.
void addFootprint(Step &step, const Setting &setting);

} // namespace fsdpc
