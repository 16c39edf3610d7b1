set(LLVM_TARGET_DEFINITIONS Passes.td)
mlir_tablegen(Passes.h.inc -gen-pass-decls -name Fsdp)
add_public_tablegen_target(fsdpc_passes_generated)

add_library(fsdpc_passes STATIC
  analysis/Accesses.cpp
  analysis/Aliases.cpp
  analysis/Buckets.cpp
  analysis/Calls.cpp
  analysis/CheckedIndices.cpp
  analysis/Indexing.cpp
  analysis/Layout.cpp
  analysis/Liveness.cpp
  analysis/MaskFactors.cpp
  analysis/Masks.cpp
  analysis/MeshShape.cpp
  analysis/Polynomial.cpp
  analysis/Rules.cpp
  analysis/SegmentBuckets.cpp
  analysis/Serving.cpp
  analysis/Spaces.cpp
  analysis/Trained.cpp
  kernels/Dequantize.cpp
  kernels/Elementwise.cpp
  kernels/ElementwiseRule.cpp
  kernels/Fusible.cpp
  kernels/Kernel.cpp
  kernels/Library.cpp
  kernels/Overwrite.cpp
  kernels/Tiling.cpp
  kernels/WriteKernel.cpp
  lower/CpuLoops.cpp
  lower/CpuNarrowFloats.cpp
  lower/DequantizeLoops.cpp
  lower/GpuElements.cpp
  lower/GpuLoops.cpp
  lower/GpuMath.cpp
  lower/GpuUpdate.cpp
  lower/KernelBuilder.cpp
  lower/LlvmBuilder.cpp
  lower/LowerCollectives.cpp
  lower/LowerFunction.cpp
  lower/LowerKernels.cpp
  lower/LowerRules.cpp
  lower/LowerToLlvm.cpp
  lower/Manifest.cpp
  optimize/AccumulateInPlace.cpp
  optimize/BuildVisibility.cpp
  optimize/DecomposeRows.cpp
  optimize/FoldProducts.cpp
  optimize/FuseKernels.cpp
  optimize/FuseLoss.cpp
  optimize/Gradients.cpp
  optimize/MoveFactors.cpp
  optimize/QuantizeFrozen.cpp
  optimize/SimplifyAttention.cpp
  optimize/SplitBackward.cpp
  optimize/StoreInPlace.cpp
  optimize/WidenGradients.cpp
  partition/ChunkMatmuls.cpp
  partition/Cuts.cpp
  partition/DeclareMesh.cpp
  partition/Emitter.cpp
  partition/FunctionLoops.cpp
  partition/KeyPassing.cpp
  partition/Loops.cpp
  partition/Partition.cpp
  partition/Parts.cpp
  partition/PropagateShardings.cpp
  partition/Regions.cpp
  partition/RepeatKeys.cpp
  partition/Resharder.cpp
  partition/SpreadExperts.cpp
  partition/StartShuffles.cpp
  partition/Tokens.cpp
  partition/Vocabulary.cpp
  schedule/BucketCollectives.cpp
  schedule/FuseStateGathers.cpp
  schedule/PlaceReshards.cpp
  schedule/PlanMemory.cpp
  schedule/PlanSchedule.cpp
  schedule/ScheduleStreams.cpp
  schedule/StageRules.cpp
  schedule/UpdateEarly.cpp
  schedule/WriteShards.cpp
  schedule/planning/CallCosts.cpp
  schedule/planning/Constraints.cpp
  schedule/planning/Footprint.cpp
  schedule/planning/ReadStep.cpp
  schedule/planning/Step.cpp
  schedule/planning/WriteStep.cpp
  shard/CompleteRules.cpp
  shard/FuseUpdates.cpp
  shard/InsertAllGather.cpp
  shard/InsertGuardedUpdate.cpp
  shard/InsertReduceScatter.cpp
  shard/InsertStateGathers.cpp
  shard/KeepRounded.cpp
  shard/LayoutSegments.cpp
  shard/OffloadSegments.cpp
  shard/PadSegments.cpp
  shard/ShardRules.cpp
  shard/rules/PlaceCalls.cpp
  shard/rules/RuleGraph.cpp
  shard/rules/Stages.cpp
  shard/rules/Waves.cpp
  specialize/Freeze.cpp
  specialize/PrepareSplit.cpp
  specialize/PruneGradients.cpp
  specialize/RoundWeights.cpp
  specialize/SelectTarget.cpp
  specialize/SelectVariant.cpp
  specialize/UpgradeFormat.cpp
  verify/VerifyGradients.cpp
  verify/VerifyMemory.cpp
  verify/VerifyModes.cpp
  verify/VerifyResults.cpp
  verify/VerifySchedule.cpp
  verify/VerifySpaces.cpp
  verify/VerifyUpdate.cpp
  verify/VerifyWaits.cpp)
# A unity build compiles each folder at once.
set_target_properties(fsdpc_passes PROPERTIES UNITY_BUILD_MODE GROUP)
get_target_property(sources fsdpc_passes SOURCES)
foreach(source ${sources})
  cmake_path(GET source PARENT_PATH folder)
  string(REPLACE / _ group ${folder})
  set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${group})
endforeach()
add_dependencies(fsdpc_passes fsdpc_passes_generated)
target_include_directories(fsdpc_passes PRIVATE ${PROJECT_SOURCE_DIR}/runtime/include)
target_include_directories(fsdpc_passes SYSTEM PRIVATE ${JSON_INCLUDE_DIR})
target_link_libraries(fsdpc_passes PUBLIC fsdpc_dialects fsdpc_planner)
