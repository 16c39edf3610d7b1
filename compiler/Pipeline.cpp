#include "compiler/Pipeline.h"
#include "passes/analysis/MeshShape.h"

#include "llvm/ADT/StringExtras.h"

using namespace mlir;

namespace fsdpc {
namespace {

/// Returns the names of all optimisations, including those that it leaves out.
SmallVector<std::string> addPasses(OpPassManager &passes, const PipelineOptions &options, const MeshShape &mesh,
                                   Extent extent) {
  const Strategy strategy = options.strategy;
  // These two choices and the reshards after forward are all that a strategy is.
  const bool isReplicated = strategy == Strategy::NoShard || options.shardSize == 1;
  const int64_t shardSize = isReplicated ? mesh.ranks() : options.shardSize;
  const bool resident = strategy == Strategy::ShardOptimizer || isReplicated;

  const bool hasBudget = !options.memoryBudget.empty();
  const bool isPlanned = hasBudget || !options.pins.empty();

  SmallVector<std::string> optimisations;
  const auto optimise = [&](std::unique_ptr<Pass> pass, bool applies = true) {
    if (!llvm::is_contained(options.disabled, optimisations.emplace_back(pass->getArgument().split('-').second)) &&
        applies)
      passes.addPass(std::move(pass));
  };
  const auto isOff = [&](StringRef name) { return llvm::is_contained(options.disabled, name); };

  passes.addPass(createUpgradeFormat());
  passes.addPass(createSelectVariant({.precision = options.precision, .evaluation = options.evaluation}));
  // Early, so that a parameter that only dead code reads is never gathered.
  passes.addPass(createPruneGradients());
  // Before the optimisations, which take the seed for a constant and fuse across the start of backward.
  if (options.splitBackward)
    passes.addPass(createPrepareSplit());
  // Before the target, whose kernel for attention depends on the mask.
  optimise(createSimplifyAttention());
  passes.addPass(createSelectTarget({.target = options.target, .cudaArch = options.cudaArch}));
  passes.addPass(createRoundWeights());
  // Before the loss and the sums are fused, which then write f32 gradients directly.
  optimise(createWidenGradients());
  optimise(createFuseLoss());
  // After the loss and attention have become single calls, and before any kernel hides the calls that have rules.
  if (mesh.ranks() > 1) {
    // A quantised parameter has no rows.
    passes.addPass(createDeclareMesh({.worldSize = options.worldSize,
                                      .shardSize = shardSize,
                                      .mesh = options.mesh,
                                      .resident = resident,
                                      .perParam = options.layout == ParameterLayout::PerParam,
                                      .frozenSlabs = options.quantizeFrozen.empty()}));
    passes.addPass(createRepeatKeys());
    // The sequence is split first, so that the ranks along `tensor` split their part of it again.
    for (auto [axis, ranks] : {std::pair("context", mesh.context), {"tensor", mesh.tensor}}) {
      if (ranks == 1)
        continue;
      passes.addPass(createPropagateShardings(
          {.axis = axis, .splitAttention = options.splitAttention, .machine = isPlanned ? options.machine : ""}));
      passes.addPass(createPartition({.axis = axis}));
    }
    passes.addPass(createSpreadExperts());
  }
  optimise(createChunkMatmuls({.chunkBytes = options.chunkBytes}), mesh.tensor > 1);
  optimise(createMoveFactors());
  optimise(createFoldProducts());
  if (!isOff("fuse-kernels"))
    passes.addPass(createDecomposeRows());
  optimise(createFuseKernels({.splitAtSaved = isPlanned}));
  // After the optimisations, which decide what backward needs of forward. No sum then overwrites a saved tensor.
  if (options.splitBackward)
    passes.addPass(createSplitBackward());
  // Nothing is overwritten before this, so the passes so far may move any read.
  passes.addPass(createAccumulateInPlace());
  // After the optimisations, for which a weight is a tensor in memory, and before the layout, which takes its bytes.
  if (!options.quantizeFrozen.empty())
    passes.addPass(createQuantizeFrozen({.quantizeFrozen = options.quantizeFrozen}));
  if (mesh.ranks() > 1)
    passes.addPass(createStartShuffles());
  passes.addPass(createInsertGuardedUpdate());
  passes.addPass(createLayoutSegments({.perParam = options.layout == ParameterLayout::PerParam}));
  passes.addPass(createPadSegments({.worldSize = options.worldSize, .shardSize = shardSize, .resident = resident}));
  passes.addPass(createOffloadSegments(
      {.offloadTo = options.offloadTo, .allWeights = options.evaluation || options.splitBackward}));
  // State cannot be given back later, so a budget has none that is optional. Its plan may keep gathered weights
  // instead.
  optimise(createKeepRounded(), !hasBudget && options.offloadTo.empty());
  passes.addPass(createInsertAllGather({.mayOffload = !options.offloadTo.empty()}));
  passes.addPass(createInsertReduceScatter());
  // After the layout and the rounded copies, which decide what a rule writes and where its tensors lie.
  passes.addPass(createCompleteRules());
  optimise(createFuseUpdates());
  passes.addPass(createShardRules({.scratchBytes = options.bucketBytes}));
  if (!isOff("fuse-kernels"))
    passes.addPass(createFuseKernels({.onlyInvoked = true}));
  passes.addPass(createStoreInPlace());
  // The early update starts at the first reduction, which buckets delay. With a budget or pins the buckets are not
  // known yet, so it starts as early as it could.
  if (!isPlanned)
    passes.addPass(createBucketCollectives({.bucketBytes = options.bucketBytes}));
  // The caller of a separate backward may read the gradients, and need not update.
  optimise(createUpdateEarly(), !options.splitBackward);
  passes.addPass(createInsertStateGathers());
  if (options.fuseStateGathers)
    passes.addPass(createFuseStateGathers({.bucketBytes = options.bucketBytes}));
  if (extent == Extent::BeforePlanning)
    return optimisations;
  // The schedule has been serial so far. A budget counts the other functions too, so they must be complete by now.
  passes.addPass(createPlanSchedule(planOptionsOf(options)));
  passes.addPass(createStageRules());
  optimise(createWriteShards());
  // Lifetimes are final only once nothing moves any more.
  passes.addPass(createPlanMemory());
  passes.addPass(createVerifySchedule());
  return optimisations;
}

} // namespace

PlanScheduleOptions planOptionsOf(const PipelineOptions &options) {
  return {.memoryBudget = options.memoryBudget,
          .machine = options.machine,
          .microBatches = options.microBatches,
          .busyRanks = options.busyRanks,
          .threads = options.threads,
          .workspace = options.workspace,
          .pins = options.pins,
          .arenaBytes = options.arenaBytes,
          .offloadTo = options.offloadTo,
          .hostMemory = options.hostMemory,
          .reshardAfterForward = options.strategy != Strategy::ShardGradOp,
          .prefetch = options.prefetch,
          .bucketBytes = options.bucketBytes};
}

SmallVector<std::string> listOptimisations() {
  OpPassManager passes;
  return addPasses(passes, {}, {}, Extent::Whole);
}

llvm::Error buildPipeline(OpPassManager &passes, const PipelineOptions &options, Extent extent) {
  if ((options.strategy == Strategy::HybridShard) != (options.shardSize != 0))
    return llvm::createStringError("hybrid_shard needs a shard size, and no other strategy takes one");
  if (options.splitBackward && (!options.memoryBudget.empty() || !options.pins.empty()))
    return llvm::createStringError("a separate backward takes no memory budget and no pins: the planner needs forward "
                                   "and backward in one function, and cannot know how many forwards will be alive");
  if (!options.offloadTo.empty() && !options.splitBackward && options.memoryBudget.empty() && options.pins.empty())
    return llvm::createStringError("the planner offloads only what does not fit, so it needs a memory budget or pins");
  if (options.splitBackward && options.strategy == Strategy::ShardGradOp)
    return llvm::createStringError("a separate backward gathers its weights again, so it cannot keep them from forward "
                                   "as shard_grad_op does; use full_shard or shard_optimizer");
  if (options.mesh == "auto")
    return llvm::createStringError("a pipeline needs the sizes of its mesh; fsdp-compile chooses them");
  llvm::Expected<MeshShape> mesh = MeshShape::parse(options.mesh);
  if (!mesh)
    return mesh.takeError();
  const SmallVector<std::string> optimisations = addPasses(passes, options, *mesh, extent);
  for (const std::string &name : options.disabled)
    if (!llvm::is_contained(optimisations, name))
      return llvm::createStringError("there is no optimisation '" + name + "' to disable; there are " +
                                     llvm::join(optimisations, ", "));
  return llvm::Error::success();
}

} // namespace fsdpc
