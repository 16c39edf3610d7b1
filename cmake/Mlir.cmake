# Defines fsdpc_llvm, fsdpc_mlir and fsdpc_lld. They are shared libraries, which link in seconds, except in a wheel.

find_package(LLVM 22.1 REQUIRED CONFIG HINTS /usr/lib/llvm-22/lib/cmake/llvm)
# MLIR's own package would require its shared library, which a wheel's build does not have.
find_program(MLIR_TABLEGEN_EXE mlir-tblgen HINTS ${LLVM_TOOLS_BINARY_DIR} REQUIRED)
list(APPEND CMAKE_MODULE_PATH ${LLVM_LIBRARY_DIR}/cmake/mlir ${LLVM_CMAKE_DIR})
include(TableGen)
include(AddLLVM)
include(AddMLIR)

# TableGen takes its include path from the directory, not from a target.
set(LLVM_TABLEGEN_FLAGS -I${LLVM_INCLUDE_DIR})

add_library(fsdpc_llvm INTERFACE)
add_library(fsdpc_mlir INTERFACE)
# Generated code counts as a system header: its warnings are not ours to fix.
target_include_directories(fsdpc_mlir SYSTEM INTERFACE ${LLVM_INCLUDE_DIRS} ${PROJECT_BINARY_DIR})
# The compiler spends its time inside MLIR's libraries, so more optimisation only slows the build.
target_compile_options(fsdpc_mlir INTERFACE $<$<CONFIG:Release>:-O1> -Wno-maybe-uninitialized)

if(FSDPC_WHEEL)
  # LLD starts every code generator that LLVM has. Empty functions in their place keep 80 MB out of the program.
  set(other_targets ${LLVM_TARGETS_TO_BUILD})
  list(REMOVE_ITEM other_targets X86 NVPTX)
  foreach(part Target TargetInfo TargetMC AsmParser AsmPrinter)
    list(TRANSFORM other_targets REPLACE "(.+)" "void LLVMInitialize\\1${part}(void) {}\n" OUTPUT_VARIABLE functions)
    string(APPEND empty_functions ${functions})
  endforeach()
  file(CONFIGURE OUTPUT OtherTargets.c CONTENT "${empty_functions}")
  add_library(fsdpc_other_targets STATIC ${PROJECT_BINARY_DIR}/OtherTargets.c)
  # The link is LLD's, which searches archives in any order, and takes a symbol from the first that has it.
  file(GLOB llvm_archives ${LLVM_LIBRARY_DIR}/libLLVM*.a)
  file(GLOB mlir_libraries ${LLVM_LIBRARY_DIR}/libMLIR*.a)
  target_link_libraries(fsdpc_llvm INTERFACE fsdpc_other_targets ${llvm_archives}
    ${LLVM_LIBRARY_DIR}/libz.a ${LLVM_LIBRARY_DIR}/libzstd.a -pthread rt ${CMAKE_DL_LIBS})
else()
  find_library(FSDPC_MLIR_LIBRARY MLIR HINTS ${LLVM_LIBRARY_DIR} REQUIRED)
  set(mlir_libraries ${FSDPC_MLIR_LIBRARY})
  target_link_libraries(fsdpc_llvm INTERFACE LLVM z zstd ${CMAKE_DL_LIBS})
endif()
target_link_libraries(fsdpc_mlir INTERFACE ${mlir_libraries} fsdpc_llvm)

# The linker is a library inside fsdp-compile, so that a host needs no C compiler.
find_library(FSDPC_LLD_ELF lldELF HINTS ${LLVM_LIBRARY_DIR} REQUIRED)
find_library(FSDPC_LLD_COMMON lldCommon HINTS ${LLVM_LIBRARY_DIR} REQUIRED)
add_library(fsdpc_lld INTERFACE)
target_link_libraries(fsdpc_lld INTERFACE ${FSDPC_LLD_ELF} ${FSDPC_LLD_COMMON} fsdpc_llvm)
