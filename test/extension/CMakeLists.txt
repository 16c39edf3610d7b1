set(LLVM_TARGET_DEFINITIONS AllToAll.td)
mlir_tablegen(AllToAll.h.inc -gen-op-decls)
mlir_tablegen(AllToAll.cpp.inc -gen-op-defs)
add_public_tablegen_target(fsdpc_extension_generated)

add_executable(fsdp-opt-extended Main.cpp)
add_dependencies(fsdp-opt-extended fsdpc_extension_generated)
target_compile_options(fsdp-opt-extended PRIVATE -O0)
target_link_libraries(fsdp-opt-extended PRIVATE fsdpc_compiler)
