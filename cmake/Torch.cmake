# Defines fsdpc_torch: the CPU part of the LibTorch inside Python's torch package. That package's own
# CMake files would ask for a CUDA toolkit and link torch_cuda.

set(FSDPC_TORCH_ROOT "" CACHE PATH "The folder of the torch package (default: that which Python3_EXECUTABLE imports)")
set(TORCH_ROOT ${FSDPC_TORCH_ROOT})
if(NOT TORCH_ROOT)
  find_package(Python3 3.10 REQUIRED COMPONENTS Interpreter)
  execute_process(
    COMMAND ${Python3_EXECUTABLE} -c
      "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])"
    OUTPUT_VARIABLE TORCH_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE RESULT_VARIABLE torch_missing ERROR_QUIET)
  if(torch_missing)
    message(FATAL_ERROR "${Python3_EXECUTABLE} has no torch; run tools/dev build, or name another with -DPython3_EXECUTABLE")
  endif()
endif()

# The runtime reaches LibTorch through this link, so that it holds no absolute path.
file(MAKE_DIRECTORY ${CMAKE_LIBRARY_OUTPUT_DIRECTORY})
file(CREATE_LINK ${TORCH_ROOT}/lib ${CMAKE_LIBRARY_OUTPUT_DIRECTORY}/torch SYMBOLIC)
set(FSDPC_TORCH_RPATH "$ORIGIN/torch")

# For the Python package, which refuses any other release.
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${TORCH_ROOT}/version.py)
file(STRINGS ${TORCH_ROOT}/version.py torch_version REGEX "^__version__")
string(REGEX MATCH "[0-9][^'\"]*" torch_version "${torch_version}")
file(WRITE ${CMAKE_LIBRARY_OUTPUT_DIRECTORY}/torch-version "${torch_version}\n")

# A copy of the headers that need no library, from the first PyTorch that this build folder sees. What is compiled
# against it stays valid when PyTorch changes.
set(header_only ${PROJECT_BINARY_DIR}/header-only)
if(NOT EXISTS ${header_only})
  file(COPY ${TORCH_ROOT}/include/torch/headeronly DESTINATION ${header_only}/torch)
endif()
add_library(fsdpc_torch_header_only INTERFACE)
target_include_directories(fsdpc_torch_header_only SYSTEM INTERFACE ${header_only})

add_library(fsdpc_torch INTERFACE)
target_include_directories(fsdpc_torch SYSTEM INTERFACE ${TORCH_ROOT}/include)
target_link_libraries(fsdpc_torch INTERFACE ${TORCH_ROOT}/lib/libtorch_cpu.so ${TORCH_ROOT}/lib/libc10.so)
