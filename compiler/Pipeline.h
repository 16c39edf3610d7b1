#pragma once

#include "passes/Passes.h"

#include "mlir/Pass/PassManager.h"

namespace fsdpc {

enum class Strategy : uint8_t { FullShard, ShardGradOp, ShardOptimizer, HybridShard, NoShard };
enum class ParameterLayout : uint8_t { Flat, PerParam };

// This declares `PipelineOptions`, a plain struct with a field for each option in Pipeline.td.
#define GEN_PASS_DECL_PIPELINE
#include "compiler/Pipeline.h.inc"

/// Before planning, the schedule is still serial, and the planner can read the step.
enum class Extent : uint8_t { BeforePlanning, Whole };

/// Adds the passes that make a scheduled, planned and verified program of an exported model. Lowering is not included.
llvm::Error buildPipeline(mlir::OpPassManager &passes, const PipelineOptions &options, Extent extent = Extent::Whole);
PlanScheduleOptions planOptionsOf(const PipelineOptions &options);

/// The names that `PipelineOptions::disabled` may hold.
llvm::SmallVector<std::string> listOptimisations();

/// Registers every pass, and the pipeline as `fsdp-pipeline`.
void registerPassesAndPipeline();

/// The options as `--fsdp-pipeline` takes them.
std::string formatOptions(const PipelineOptions &options);

class PipelinePass;

/// Makes the pipeline's options flags of the running program. Create it before the command line is parsed.
class PipelineFlags {
public:
  PipelineFlags(llvm::cl::OptionCategory &general, llvm::cl::OptionCategory &planning);
  ~PipelineFlags();

  PipelineOptions read() const;

private:
  /// The pass holds the options, and is never run.
  std::unique_ptr<PipelinePass> pass;
  std::string disableHelp;
  /// Each of these flags has one value, while a pass's list splits at commas, which a pattern or a path may hold.
  llvm::cl::list<std::string> pins;
  llvm::cl::list<std::string> offloadTo;
  llvm::cl::list<std::string> quantizeFrozen;
};

} // namespace fsdpc
