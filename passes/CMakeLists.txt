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
  fusion/Elementwise.cpp
  fusion/Fusible.cpp
  fusion/Kernel.cpp
  fusion/WriteKernel.cpp
  lowering/CpuLoops.cpp
  lowering/LlvmBuilder.cpp
  lowering/Manifest.cpp
  planning/CallCosts.cpp
  planning/Footprint.cpp
  planning/ReadStep.cpp
  planning/WriteStep.cpp
  AccumulateInPlace.cpp
  BucketCollectives.cpp
  DecomposeRows.cpp
  DistributeMuon.cpp
  FoldProducts.cpp
  Freeze.cpp
  FuseKernels.cpp
  FuseLoss.cpp
  FuseStateGathers.cpp
  HoistTables.cpp
  InsertAllGather.cpp
  InsertGuardedUpdate.cpp
  InsertReduceScatter.cpp
  InsertStateGathers.cpp
  KeepRounded.cpp
  LayoutSegments.cpp
  LowerKernels.cpp
  LowerToLlvm.cpp
  PadSegments.cpp
  PlaceReshards.cpp
  PlanMemory.cpp
  PlanSchedule.cpp
  PruneGradients.cpp
  RoundWeights.cpp
  ScheduleStreams.cpp
  SelectTarget.cpp
  SelectVariant.cpp
  SimplifyAttention.cpp
  UpdateEarly.cpp
  VerifySchedule.cpp
  WidenGradients.cpp)
target_sources(fsdpc_passes PRIVATE
  fusion/Tiling.cpp
  lowering/GpuElements.cpp
  lowering/GpuLoops.cpp
  lowering/GpuMath.cpp
  lowering/KernelBuilder.cpp)
add_dependencies(fsdpc_passes fsdpc_passes_generated)
target_include_directories(fsdpc_passes PRIVATE ${PROJECT_SOURCE_DIR}/runtime/include)
target_link_libraries(fsdpc_passes PUBLIC fsdpc_dialects fsdpc_planner)
