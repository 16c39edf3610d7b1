# These three are headers only.
find_path(CLI11_INCLUDE_DIR CLI/CLI.hpp REQUIRED)
find_path(XXHASH_INCLUDE_DIR xxhash.h REQUIRED)
find_path(ASIO_INCLUDE_DIR asio.hpp REQUIRED)
find_package(OpenMP REQUIRED COMPONENTS CXX)
find_package(Threads REQUIRED)

# What cannot see LibTorch. A wheel compiles it once, for all releases of PyTorch.
add_library(fsdpc_core STATIC
  checkpoint/Choice.cpp
  checkpoint/Commands.cpp
  checkpoint/Digest.cpp
  checkpoint/Export.cpp
  checkpoint/Index.cpp
  checkpoint/Migration.cpp
  checkpoint/Nonfinite.cpp
  checkpoint/Prequantized.cpp
  checkpoint/Reader.cpp
  checkpoint/RunFolder.cpp
  checkpoint/RunLock.cpp
  checkpoint/Safetensors.cpp
  checkpoint/WeightFiles.cpp
  checkpoint/WeightNames.cpp
  comm/Agreement.cpp
  comm/HostCollectives.cpp
  comm/HostGroup.cpp
  comm/Job.cpp
  comm/LocalSocket.cpp
  comm/NetworkCommunicator.cpp
  comm/Rendezvous.cpp
  comm/SharedMemoryCommunicator.cpp
  comm/TcpNetwork.cpp
  comm/TwoLevelCommunicator.cpp
  data/BareTokens.cpp
  data/Dataset.cpp
  data/Loader.cpp
  data/TokenLayout.cpp
  device/AlignedMapping.cpp
  device/cpu/CpuStreams.cpp
  device/cpu/HostMemory.cpp
  device/cpu/kernels/BlockedGemm.cpp
  device/cpu/kernels/Tiles.cpp
  device/offload/DiskFile.cpp
  device/offload/DiskPass.cpp
  exec/Dealing.cpp
  exec/Exchange.cpp
  exec/Facts.cpp
  exec/Shuffles.cpp
  state/Dequantize.cpp
  state/Manifest.cpp
  state/Program.cpp
  state/Settings.cpp
  support/Dtype.cpp
  support/File.cpp
  support/Json.cpp
  support/Module.cpp
  support/Processes.cpp
  train/Launcher.cpp
  train/Progress.cpp
  train/Signals.cpp)
target_link_libraries(fsdpc_core PRIVATE fsdpc_torch_header_only)
target_compile_options(fsdpc_core PRIVATE -fopenmp-simd)

# What touches LibTorch, and is compiled for each release.
add_library(fsdpc_runtime SHARED
  api/CheckpointApi.cpp
  api/Handle.cpp
  api/ModuleApi.cpp
  api/OffloadApi.cpp
  api/SplitApi.cpp
  api/StateApi.cpp
  api/TrainerApi.cpp
  checkpoint/History.cpp
  checkpoint/Resume.cpp
  checkpoint/Saver.cpp
  checkpoint/Weights.cpp
  comm/Backend.cpp
  comm/MasterStore.cpp
  comm/StagedCommunicator.cpp
  device/Copies.cpp
  device/Device.cpp
  device/HostPages.cpp
  device/LentResults.cpp
  device/Matmuls.cpp
  device/Parts.cpp
  device/cpu/CpuDevice.cpp
  device/cpu/Pool.cpp
  device/cpu/StressDevice.cpp
  device/cpu/kernels/Attention.cpp
  device/cpu/kernels/Dropout.cpp
  device/cpu/kernels/Embedding.cpp
  device/cpu/kernels/Gemm.cpp
  device/cpu/kernels/Loss.cpp
  device/cpu/kernels/Matmul.cpp
  device/cpu/kernels/Update.cpp
  device/cpu/kernels/Visibility.cpp
  device/cpu/kernels/Widen.cpp
  device/offload/Offload.cpp
  device/offload/OffloadedUpdate.cpp
  exec/AtenOperator.cpp
  exec/Batch.cpp
  exec/CallSite.cpp
  exec/Check.cpp
  exec/EagerCollectives.cpp
  exec/EarlyUpdate.cpp
  exec/Executor.cpp
  exec/ModuleCalls.cpp
  exec/Operations.cpp
  exec/Optimizer.cpp
  exec/Profile.cpp
  exec/ProgramAbi.cpp
  exec/RankPool.cpp
  exec/Replays.cpp
  exec/Rules.cpp
  exec/SplitStep.cpp
  exec/Trainer.cpp
  state/DeclaredState.cpp
  state/Home.cpp
  state/Quantize.cpp
  state/State.cpp
  support/Messages.cpp
  support/Release.cpp
  train/Groups.cpp
  train/Inputs.cpp
  train/Options.cpp
  train/Outputs.cpp
  train/Run.cpp
  train/Train.cpp
  train/Validation.cpp
  $<TARGET_OBJECTS:fsdpc_core>)

foreach(target fsdpc_core fsdpc_runtime)
  # A unity build compiles each folder at once. The kernels stay apart, so that what is inlined in one does not depend on another.
  set_target_properties(${target} PROPERTIES UNITY_BUILD_MODE GROUP)
  get_target_property(sources ${target} SOURCES)
  foreach(source ${sources})
    if(source MATCHES "^([a-z]+|device/cpu)/[^/]+$")
      string(REPLACE / _ group ${CMAKE_MATCH_1})
      set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${group})
    endif()
  endforeach()
  target_include_directories(${target} PUBLIC include)
  target_include_directories(${target} SYSTEM PUBLIC ${JSON_INCLUDE_DIR}
    PRIVATE ${CLI11_INCLUDE_DIR} ${XXHASH_INCLUDE_DIR} ${ASIO_INCLUDE_DIR})
  # Without these, sqrt and comparisons keep loops from being vectorised. No result changes.
  target_compile_options(${target} PRIVATE -fno-math-errno -fno-trapping-math)
  target_link_libraries(${target} PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
endforeach()
# These would bring LibTorch's headers into a unit of their own each.
set_source_files_properties(comm/Backend.cpp comm/StagedCommunicator.cpp device/offload/Offload.cpp
  device/offload/OffloadedUpdate.cpp PROPERTIES UNITY_GROUP device)
set_source_files_properties(device/offload/DiskFile.cpp device/offload/DiskPass.cpp PROPERTIES UNITY_GROUP comm)
set_source_files_properties(comm/MasterStore.cpp support/Messages.cpp support/Release.cpp PROPERTIES UNITY_GROUP libtorch)
target_link_libraries(fsdpc_runtime PUBLIC fsdpc_torch)
# ThreadSanitizer cannot see how OpenMP's threads synchronise. Without it, the kernels' loops are serial.
if(FSDPC_SANITIZE MATCHES thread)
  target_compile_options(fsdpc_runtime PUBLIC -fopenmp-simd)
else()
  target_link_libraries(fsdpc_runtime PUBLIC OpenMP::OpenMP_CXX)
endif()
set_target_properties(fsdpc_runtime PROPERTIES BUILD_WITH_INSTALL_RPATH ON INSTALL_RPATH "${FSDPC_TORCH_RPATH}")

add_library(fsdpc_main STATIC train/Main.cpp)
target_include_directories(fsdpc_main PRIVATE include)

# oneDNN is loaded at run time, through a library of ours. The two source files say why.
find_path(ONEDNN_INCLUDE_DIR oneapi/dnnl/dnnl.h)
find_library(ONEDNN_LIBRARY dnnl)
if(FSDPC_USE_ONEDNN AND ONEDNN_INCLUDE_DIR AND ONEDNN_LIBRARY)
  add_library(fsdpc_onednn_loader MODULE device/cpu/kernels/OneDnnMemory.cpp)
  set_target_properties(fsdpc_onednn_loader PROPERTIES OUTPUT_NAME fsdpc_onednn)
  target_link_libraries(fsdpc_onednn_loader PRIVATE -Wl,--no-as-needed ${ONEDNN_LIBRARY})
  add_dependencies(fsdpc_runtime fsdpc_onednn_loader)
  add_library(fsdpc_onednn OBJECT device/cpu/kernels/OneDnnGemm.cpp)
  target_include_directories(fsdpc_onednn SYSTEM PRIVATE ${ONEDNN_INCLUDE_DIR})
  target_sources(fsdpc_runtime PRIVATE $<TARGET_OBJECTS:fsdpc_onednn>)
  set_source_files_properties(device/cpu/kernels/Gemm.cpp PROPERTIES COMPILE_DEFINITIONS FSDPC_HAS_ONEDNN)
elseif(FSDPC_USE_ONEDNN)
  message(STATUS "Building without oneDNN, so `--gemm onednn` will be refused")
endif()

if(TARGET fsdpc_cuda_toolkit)
  include(Cuda.cmake)
endif()
