# The part that calls neither CUDA nor NCCL itself. Tests run it on the CPU.
add_library(fsdpc_cuda_logic STATIC
  device/cuda/Attention.cpp
  device/cuda/AttentionChoice.cpp
  device/cuda/AttentionLayout.cpp
  device/cuda/AttentionPlan.cpp
  device/cuda/FusedAttention.cpp)
target_link_libraries(fsdpc_cuda_logic PUBLIC fsdpc_runtime fsdpc_cuda_headers)

set(image ${CMAKE_CURRENT_BINARY_DIR}/Kernels.fatbin)
fsdpc_compile_cuda(${CMAKE_CURRENT_SOURCE_DIR}/device/cuda/Kernels.cu ${image})
set_source_files_properties(device/cuda/KernelImage.cpp PROPERTIES
  OBJECT_DEPENDS ${image} COMPILE_DEFINITIONS FSDPC_KERNEL_IMAGE="${image}")
add_library(fsdpc_cuda SHARED
  comm/cuda/GpuChoice.cpp
  comm/cuda/NcclCommunicator.cpp
  comm/cuda/NcclSession.cpp
  comm/cuda/Open.cpp
  device/cuda/Backlog.cpp
  device/cuda/CudaDevice.cpp
  device/cuda/CudaGraph.cpp
  device/cuda/CudaMemory.cpp
  device/cuda/CudaStream.cpp
  device/cuda/GeneratedKernels.cpp
  device/cuda/KernelImage.cpp
  device/cuda/KernelLibrary.cpp
  device/cuda/Kernels.cpp
  device/cuda/Operators.cpp)
target_link_libraries(fsdpc_cuda PRIVATE fsdpc_cuda_logic fsdpc_cuda_toolkit)
# All of it only queues work for the GPU, so more optimisation would only slow the build.
target_compile_options(fsdpc_cuda PRIVATE $<$<CONFIG:Release>:-O1>)
target_compile_options(fsdpc_cuda_logic PRIVATE $<$<CONFIG:Release>:-O1>)
option(FSDPC_COVER_CUDA "Count with gcov which lines of the CUDA back end run; tools/cuda_coverage.py sets it" OFF)
if(FSDPC_COVER_CUDA)
  target_compile_options(fsdpc_cuda PRIVATE -O0 --coverage)
  target_compile_options(fsdpc_cuda_logic PRIVATE -O0 --coverage)
  target_link_options(fsdpc_cuda_logic INTERFACE --coverage LINKER:--undefined=__gcov_dump)
endif()
# An RPATH, unlike a RUNPATH, comes before the toolkit that LD_LIBRARY_PATH may name.
target_link_options(fsdpc_cuda PRIVATE LINKER:--disable-new-dtags LINKER:--no-undefined)
set_target_properties(fsdpc_cuda PROPERTIES BUILD_WITH_INSTALL_RPATH ON INSTALL_RPATH "${FSDPC_CUDA_RPATH}")
