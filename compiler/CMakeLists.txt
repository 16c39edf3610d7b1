set(LLVM_TARGET_DEFINITIONS Pipeline.td)
mlir_tablegen(Pipeline.h.inc -gen-pass-decls)
add_public_tablegen_target(fsdpc_compiler_generated)

add_library(fsdpc_compiler STATIC
  ChooseMesh.cpp Compile.cpp Emit.cpp Link.cpp ModelText.cpp Overwrites.cpp Pipeline.cpp PipelinePass.cpp
  PlanReport.cpp)
add_dependencies(fsdpc_compiler fsdpc_compiler_generated)
target_link_libraries(fsdpc_compiler PUBLIC fsdpc_passes PRIVATE fsdpc_lld)
# Some files use LLVM's namespace and the others MLIR's, which have names in common. The pipeline stays apart, or a
# static fsdp-opt would hold the code generators and the linker.
set_target_properties(fsdpc_compiler PROPERTIES UNITY_BUILD_MODE GROUP)
set_source_files_properties(Emit.cpp Link.cpp ModelText.cpp Overwrites.cpp PROPERTIES UNITY_GROUP llvm)
set_source_files_properties(ChooseMesh.cpp Compile.cpp PlanReport.cpp PROPERTIES UNITY_GROUP mlir)
set_source_files_properties(Pipeline.cpp PipelinePass.cpp PROPERTIES UNITY_GROUP pipeline)
target_include_directories(fsdpc_compiler PRIVATE ${PROJECT_SOURCE_DIR}/runtime/include)
