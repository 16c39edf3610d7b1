# Defines fsdpc_mlir: MLIR and LLVM as shared libraries, which link in seconds.

find_package(LLVM 22.1 REQUIRED CONFIG HINTS /usr/lib/llvm-22/lib/cmake/llvm)
find_package(MLIR REQUIRED CONFIG HINTS ${LLVM_LIBRARY_DIR}/cmake/mlir)
list(APPEND CMAKE_MODULE_PATH ${MLIR_CMAKE_DIR} ${LLVM_CMAKE_DIR})
include(TableGen)
include(AddLLVM)
include(AddMLIR)

# TableGen takes its include path from the directory, not from a target.
set(LLVM_TABLEGEN_FLAGS -I${LLVM_INCLUDE_DIR})

add_library(fsdpc_mlir INTERFACE)
# Generated code counts as a system header: its warnings are not ours to fix.
target_include_directories(fsdpc_mlir SYSTEM INTERFACE
  ${MLIR_INCLUDE_DIRS} ${LLVM_INCLUDE_DIRS} ${PROJECT_BINARY_DIR})
# The compiler spends its time inside MLIR's libraries, so more optimisation only slows the build.
target_compile_options(fsdpc_mlir INTERFACE $<$<CONFIG:Release>:-O1> -Wno-maybe-uninitialized)
target_link_libraries(fsdpc_mlir INTERFACE MLIR LLVM)
