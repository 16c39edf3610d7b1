find_package(nlohmann_json 3.11 REQUIRED)
find_package(CLI11 2.1 REQUIRED)
find_path(XXHASH_INCLUDE_DIR xxhash.h REQUIRED)
find_package(OpenMP REQUIRED COMPONENTS CXX)
find_package(Threads REQUIRED)
# Only oneDNN's headers: the library is loaded at run time, and OneDnnGemm.cpp says why.
find_path(ONEDNN_INCLUDE_DIR oneapi/dnnl/dnnl.h REQUIRED)

add_library(fsdpc_onednn OBJECT cpu/kernels/OneDnnGemm.cpp)
target_include_directories(fsdpc_onednn SYSTEM PRIVATE ${ONEDNN_INCLUDE_DIR})

add_library(fsdpc_runtime SHARED
  checkpoint/Commands.cpp
  checkpoint/Index.cpp
  checkpoint/Reader.cpp
  checkpoint/Resume.cpp
  checkpoint/RunFolder.cpp
  checkpoint/Saver.cpp
  comm/Agreement.cpp
  comm/HostGroup.cpp
  comm/Job.cpp
  comm/LocalSocket.cpp
  comm/SharedMemoryCommunicator.cpp
  cpu/CpuDevice.cpp
  cpu/CpuStreams.cpp
  cpu/HostMemory.cpp
  cpu/Pool.cpp
  cpu/kernels/Attention.cpp
  cpu/kernels/Dropout.cpp
  cpu/kernels/Matmul.cpp
  cpu/kernels/Movement.cpp
  cpu/kernels/Update.cpp
  cpu/kernels/Widen.cpp
  exec/AtenOperator.cpp
  exec/Batch.cpp
  exec/CallSite.cpp
  exec/Executor.cpp
  exec/Optimizer.cpp
  exec/Orthogonalize.cpp
  exec/ProgramAbi.cpp
  exec/State.cpp
  exec/Trainer.cpp
  exec/TrainerApi.cpp
  io/Dataset.cpp
  io/Loader.cpp
  io/Safetensors.cpp
  io/WeightFiles.cpp
  io/WeightNames.cpp
  io/Weights.cpp
  program/Facts.cpp
  program/Manifest.cpp
  program/Program.cpp
  program/Settings.cpp
  support/Dtype.cpp
  support/Error.cpp
  support/File.cpp
  train/Launcher.cpp
  train/Options.cpp
  train/Progress.cpp
  train/Run.cpp
  train/Train.cpp
  train/Validation.cpp
  $<TARGET_OBJECTS:fsdpc_onednn>)
target_include_directories(fsdpc_runtime PUBLIC include)
target_include_directories(fsdpc_runtime SYSTEM PRIVATE ${XXHASH_INCLUDE_DIR})
# Without these, sqrt and comparisons keep loops from being vectorised. No result changes.
target_compile_options(fsdpc_runtime PRIVATE -fno-math-errno -fno-trapping-math)
target_link_libraries(fsdpc_runtime
  PUBLIC fsdpc_torch OpenMP::OpenMP_CXX
  PRIVATE CLI11::CLI11 nlohmann_json::nlohmann_json Threads::Threads ${CMAKE_DL_LIBS})
set_target_properties(fsdpc_runtime PROPERTIES BUILD_WITH_INSTALL_RPATH ON INSTALL_RPATH "$ORIGIN/torch")

add_library(fsdpc_main STATIC train/Main.cpp)
target_include_directories(fsdpc_main PRIVATE include)
