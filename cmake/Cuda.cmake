# Defines fsdpc_cuda_headers, fsdpc_cuda_toolkit and fsdpc_compile_cuda(), if there is a toolkit. CMake's own support
# for CUDA would link the toolkit's libraries, and LibTorch needs those that came with it.

set(FSDPC_CUDA_ARCHITECTURES "80;90" CACHE STRING "The GPUs to build kernels for. Newer ones compile the last one's PTX")
if(NOT FSDPC_USE_CUDA)
  return()
endif()

find_program(FSDPC_NVCC nvcc HINTS ENV CUDA_HOME /usr/local/cuda PATH_SUFFIXES bin)
if(NOT FSDPC_NVCC OR NOT EXISTS ${TORCH_ROOT}/lib/libtorch_cuda.so)
  message(WARNING "Building without the CUDA back end, which needs nvcc and a PyTorch that has CUDA")
  return()
endif()
file(STRINGS ${TORCH_ROOT}/version.py torch_cuda REGEX "^cuda")
string(REGEX MATCH "[0-9]+" cuda_major "${torch_cuda}")

file(REAL_PATH ${FSDPC_NVCC} nvcc)
cmake_path(GET nvcc PARENT_PATH toolkit)
cmake_path(GET toolkit PARENT_PATH toolkit)
set(wheels ${TORCH_ROOT}/../nvidia)
set(places ${wheels}/cu${cuda_major} ${wheels}/cuda_runtime ${wheels}/nccl ${toolkit})
find_library(FSDPC_CUDART libcudart.so.${cuda_major} HINTS ${places} PATH_SUFFIXES lib lib64)
find_library(FSDPC_NCCL libnccl.so.2 HINTS ${places} PATH_SUFFIXES lib lib64)
find_path(FSDPC_NCCL_INCLUDE_DIR nccl.h HINTS ${places} PATH_SUFFIXES include)
find_path(FSDPC_CUDA_INCLUDE_DIR cuda_runtime_api.h HINTS ${toolkit} PATH_SUFFIXES include targets/x86_64-linux/include)
if(NOT FSDPC_CUDART OR NOT FSDPC_CUDA_INCLUDE_DIR OR NOT FSDPC_NCCL OR NOT FSDPC_NCCL_INCLUDE_DIR)
  message(WARNING "Building without the CUDA back end: the CUDA runtime or NCCL is missing")
  return()
endif()

# An older toolkit serves, since the back end calls only what CUDA 12 and 13 share. A newer one's kernels may need a
# newer driver than PyTorch does.
file(STRINGS ${FSDPC_CUDA_INCLUDE_DIR}/cuda_runtime_api.h toolkit_version REGEX "^#define CUDART_VERSION ")
string(REGEX MATCH "[0-9]+" toolkit_version "${toolkit_version}")
math(EXPR toolkit_major "${toolkit_version} / 1000")
if(toolkit_major GREATER cuda_major)
  message(WARNING "Building without the CUDA back end: ${nvcc} is of CUDA ${toolkit_major}, "
    "but PyTorch was built for CUDA ${cuda_major}. Name an older one with -DFSDPC_NVCC")
  return()
endif()

# As with LibTorch, the back end reaches them through links.
set(FSDPC_CUDA_RPATH "$ORIGIN;${FSDPC_TORCH_RPATH}")
foreach(library ${FSDPC_CUDART} ${FSDPC_NCCL})
  cmake_path(GET library FILENAME name)
  file(CREATE_LINK ${library} ${CMAKE_LIBRARY_OUTPUT_DIRECTORY}/${name} SYMBOLIC)
endforeach()

add_library(fsdpc_cuda_headers INTERFACE)
target_include_directories(fsdpc_cuda_headers SYSTEM INTERFACE ${FSDPC_NCCL_INCLUDE_DIR} ${FSDPC_CUDA_INCLUDE_DIR})
add_library(fsdpc_cuda_toolkit INTERFACE)
target_link_libraries(fsdpc_cuda_toolkit INTERFACE fsdpc_cuda_headers
  ${TORCH_ROOT}/lib/libtorch_cuda.so ${TORCH_ROOT}/lib/libc10_cuda.so ${FSDPC_CUDART} ${FSDPC_NCCL})

# Makes a fat binary with no host code. It is not compressed, so that tests can read its PTX.
function(fsdpc_compile_cuda source image)
  foreach(arch ${FSDPC_CUDA_ARCHITECTURES})
    list(APPEND codes -gencode=arch=compute_${arch},code=sm_${arch})
  endforeach()
  list(GET FSDPC_CUDA_ARCHITECTURES -1 newest)
  add_custom_command(OUTPUT ${image} DEPENDS ${source} DEPFILE ${image}.d VERBATIM
    COMMAND ${FSDPC_NVCC} -fatbin --no-compress ${source} -o ${image} -MD -MF ${image}.d -std=c++20 -O3 --expt-relaxed-constexpr
      -ccbin ${CMAKE_CXX_COMPILER} -I ${PROJECT_SOURCE_DIR} -isystem ${TORCH_ROOT}/include
      ${codes} -gencode=arch=compute_${newest},code=compute_${newest})
endfunction()
