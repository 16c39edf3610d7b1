# Generates <prefix><name>.h.inc and .cpp.inc from the current TableGen file.
macro(fsdpc_tablegen_pair prefix name generator)
  mlir_tablegen(${prefix}${name}.h.inc -gen-${generator}-decls ${ARGN})
  mlir_tablegen(${prefix}${name}.cpp.inc -gen-${generator}-defs ${ARGN})
endmacro()

file(MAKE_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/compute ${CMAKE_CURRENT_BINARY_DIR}/fsdp)

set(LLVM_TARGET_DEFINITIONS compute/ComputeOps.td)
fsdpc_tablegen_pair(compute/Compute Dialect dialect -dialect=compute)
fsdpc_tablegen_pair(compute/Compute Types typedef -typedefs-dialect=compute)
fsdpc_tablegen_pair(compute/Compute Attrs attrdef -attrdefs-dialect=compute)
fsdpc_tablegen_pair(compute/Compute Ops op)

set(LLVM_TARGET_DEFINITIONS fsdp/FsdpOps.td)
fsdpc_tablegen_pair(fsdp/Fsdp Dialect dialect -dialect=fsdp)
fsdpc_tablegen_pair(fsdp/Fsdp Types typedef -typedefs-dialect=fsdp)
fsdpc_tablegen_pair(fsdp/Fsdp Ops op)

set(LLVM_TARGET_DEFINITIONS fsdp/FsdpBase.td)
fsdpc_tablegen_pair(fsdp/Fsdp Enums enum)
set(LLVM_TARGET_DEFINITIONS fsdp/FsdpInterfaces.td)
fsdpc_tablegen_pair(fsdp/Fsdp Interfaces op-interface)
add_public_tablegen_target(fsdpc_dialects_generated)

add_library(fsdpc_dialects STATIC
  compute/Arguments.cpp
  compute/Bounds.cpp
  compute/ComputeOps.cpp
  compute/ComputeTypes.cpp
  compute/NamedCalls.cpp
  compute/Operators.cpp
  fsdp/FsdpDeclarations.cpp
  fsdp/FsdpDialect.cpp
  fsdp/FsdpOps.cpp
  fsdp/FsdpRules.cpp
  fsdp/FsdpUpdateOps.cpp
  fsdp/Transfers.cpp)
# TableGen gives the two dialects' type parsers one name.
set_source_files_properties(fsdp/FsdpDialect.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
add_dependencies(fsdpc_dialects fsdpc_dialects_generated)
target_link_libraries(fsdpc_dialects PUBLIC fsdpc_mlir)
