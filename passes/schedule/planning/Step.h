#pragma once

// The bridge between a function's ops and the planner's graph. Only the reader (ReadStep.cpp) and the writer
// (WriteStep.cpp) know about buckets, through passes/analysis/SegmentBuckets.h.

#include "dialects/fsdp/Fsdp.h"
#include "passes/Passes.h"
#include "planner/Machine.h"
#include "planner/Schedule.h"

namespace fsdpc {

/// What a search or a report assumes about the run.
struct Setting {
  planner::Machine machine;
  int64_t microBatches = 1;
  /// If it is set, this size replaces the estimate of the workspace.
  std::optional<int64_t> workspaceBytes;
  std::vector<planner::Tier> tiers = {};
  /// The ranks that have micro-batches, spread evenly over the pools; or 0 for all.
  int64_t busyRanks = 0;

  /// Checks and converts the options of `--fsdp-plan-schedule`.
  static llvm::Expected<Setting> parse(const PlanScheduleOptions &options, bool isGpu);
};

/// Where a function's all-gathers and reduce-scatters run: on the compute stream, which they block, or on their own.
enum class Streams : uint8_t { Serial, Overlapped };

/// A function, with the graph and the schedule that its ops describe.
struct Step {
  /// Whether a function gathers any weight buffer, or reduces any gradient buffer. The scheduler leaves the others
  /// alone.
  static bool needsSchedule(fsdp::FuncOp function);
  /// The graph has no costs and no footprint, and so is the same on every machine.
  static llvm::Expected<Step> readFunction(fsdp::FuncOp function);
  /// Reads the function `micro_batch` likewise. The module must be sharded, and hold one variant.
  static llvm::Expected<Step> readMicroBatch(mlir::ModuleOp module);
  /// Reads `micro_batch` with its costs and its footprint.
  static llvm::Expected<Step> read(mlir::ModuleOp module, const Setting &setting);

  /// Replaces the function's ops with those of a plan's schedule. This object then describes the function no more.
  void rewrite(const planner::Plan &plan, Streams newStreams);

  fsdp::FuncOp function;
  planner::Graph graph;
  planner::Schedule schedule;
  Streams streams = Streams::Serial;
  /// These three are indexed by the graph's numbers.
  std::vector<mlir::Operation *> calls;
  std::vector<fsdp::SegmentOp> segments;
  std::vector<mlir::Type> gatheredTypes;
  /// The graph's tensor for each result of a call that has storage of its own.
  llvm::DenseMap<mlir::Value, int> tensors;
  /// The graph's segment for each weight buffer, and for each gradient buffer.
  llvm::DenseMap<mlir::Value, int> gathered;
  llvm::DenseMap<mlir::Value, int> gradientBuffers;
  /// For each buffer that holds an activation on its way to another tier and back: the value that was copied out.
  llvm::DenseMap<mlir::Value, mlir::Value> moved;
};

/// Reads and visits each function that needs a schedule. It reports a function that cannot be read, and fails.
mlir::LogicalResult forEachStep(mlir::ModuleOp module, llvm::function_ref<void(Step &)> visit);

/// Lets `choose` change the plan of each function that is still serial, and rewrites the function.
mlir::LogicalResult replanSerialSteps(mlir::ModuleOp module, Streams newStreams,
                                      llvm::function_ref<void(const planner::Graph &, planner::Plan &)> choose);

/// Adds what lies outside `micro_batch` to a step that has been read: the state, the workspace and the update.
void addFootprint(Step &step, const Setting &setting);

} // namespace fsdpc
