set(LLVM_TARGET_DEFINITIONS Passes.td)
mlir_tablegen(Passes.h.inc -gen-pass-decls -name Fsdp)
add_public_tablegen_target(fsdpc_passes_generated)

add_library(fsdpc_passes STATIC
  analysis/Aliases.cpp
  analysis/Buckets.cpp
  analysis/Calls.cpp
  analysis/Indexing.cpp
  analysis/Layout.cpp
  analysis/Liveness.cpp
  analysis/Masks.cpp
  analysis/Polynomial.cpp
  analysis/Trained.cpp
  lower/CpuLoops.cpp
  lower/GpuElements.cpp
  lower/GpuLoops.cpp
  lower/GpuMath.cpp
  lower/KernelBuilder.cpp
  lower/LlvmBuilder.cpp
  lower/LowerKernels.cpp
  lower/LowerToLlvm.cpp
  lower/Manifest.cpp
  optimize/AccumulateInPlace.cpp
  optimize/DecomposeRows.cpp
  optimize/FoldProducts.cpp
  optimize/FuseKernels.cpp
  optimize/FuseLoss.cpp
  optimize/HoistTables.cpp
  optimize/SimplifyAttention.cpp
  optimize/WidenGradients.cpp
  kernels/Elementwise.cpp
  kernels/Fusible.cpp
  kernels/Kernel.cpp
  kernels/Tiling.cpp
  kernels/WriteKernel.cpp
  schedule/BucketCollectives.cpp
  schedule/FuseStateGathers.cpp
  schedule/PlaceReshards.cpp
  schedule/PlanMemory.cpp
  schedule/PlanSchedule.cpp
  schedule/ScheduleStreams.cpp
  schedule/UpdateEarly.cpp
  schedule/planning/CallCosts.cpp
  schedule/planning/Footprint.cpp
  schedule/planning/ReadStep.cpp
  schedule/planning/Step.cpp
  schedule/planning/WriteStep.cpp
  shard/DistributeMuon.cpp
  shard/InsertAllGather.cpp
  shard/InsertGuardedUpdate.cpp
  shard/InsertReduceScatter.cpp
  shard/InsertStateGathers.cpp
  shard/KeepRounded.cpp
  shard/LayoutSegments.cpp
  shard/PadSegments.cpp
  specialize/Freeze.cpp
  specialize/PruneGradients.cpp
  specialize/RoundWeights.cpp
  specialize/SelectTarget.cpp
  specialize/SelectVariant.cpp
  verify/VerifySchedule.cpp)
add_dependencies(fsdpc_passes fsdpc_passes_generated)
target_include_directories(fsdpc_passes PRIVATE ${PROJECT_SOURCE_DIR}/runtime/include)
target_link_libraries(fsdpc_passes PUBLIC fsdpc_dialects fsdpc_planner)
