# Only the runtime's readers, which build much faster than all of it.
set(readers
  checkpoint/Index checkpoint/Migration checkpoint/Nonfinite checkpoint/Reader checkpoint/Safetensors
  checkpoint/WeightFiles checkpoint/WeightNames data/BareTokens data/Dataset data/TokenLayout device/Device exec/Batch
  state/Manifest state/Settings support/Dtype support/File support/Json)
list(TRANSFORM readers REPLACE ".+" ${PROJECT_SOURCE_DIR}/runtime/\\0.cpp)
add_library(fsdpc_readers STATIC ${readers})
target_include_directories(fsdpc_readers PUBLIC ${PROJECT_SOURCE_DIR}/runtime/include)
target_compile_options(fsdpc_readers PRIVATE -ffunction-sections)
target_link_libraries(fsdpc_readers PUBLIC fsdpc_torch)

add_custom_target(fuzzers)
function(add_fuzzer name library)
  add_executable(fuzz-${name} ${ARGN})
  target_link_libraries(fuzz-${name} PRIVATE ${library})
  target_link_options(fuzz-${name} PRIVATE -fsanitize=fuzzer LINKER:--gc-sections)
  add_dependencies(fuzzers fuzz-${name})
endfunction()

add_fuzzer(weights fsdpc_readers Weights.cpp)
add_fuzzer(data fsdpc_readers Data.cpp)
add_fuzzer(checkpoint fsdpc_readers Checkpoint.cpp)
add_fuzzer(planner fsdpc_planner Planner.cpp)
add_fuzzer(model fsdpc_dialects Model.cpp ${PROJECT_SOURCE_DIR}/compiler/ModelText.cpp)
