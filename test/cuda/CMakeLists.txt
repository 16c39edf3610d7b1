# The stand-in takes the driver's name, under which PyTorch looks some of its functions up.
set(operators CudaOnlyOperators.cpp Operators.cpp Random.cpp)
set(driver Devices.cpp Libraries.cpp Memory.cpp Nccl.cpp Rules.cpp Scheduler.cpp Streams.cpp)
add_library(fsdpc_cuda_standin SHARED ${operators} ${driver})
set_source_files_properties(${operators} PROPERTIES UNITY_GROUP operators)
set_source_files_properties(${driver} PROPERTIES UNITY_GROUP driver)
target_link_libraries(fsdpc_cuda_standin PRIVATE fsdpc_ptx fsdpc_torch fsdpc_cuda_toolkit ${CMAKE_DL_LIBS})
target_link_options(fsdpc_cuda_standin PRIVATE LINKER:--disable-new-dtags LINKER:--no-undefined)
set_target_properties(fsdpc_cuda_standin PROPERTIES
  UNITY_BUILD_MODE GROUP OUTPUT_NAME cuda SUFFIX .so.1 LIBRARY_OUTPUT_DIRECTORY ${CMAKE_LIBRARY_OUTPUT_DIRECTORY}/standin
  BUILD_WITH_INSTALL_RPATH ON INSTALL_RPATH "$ORIGIN/..;$ORIGIN/../torch")

# The stand-in comes first, so that its functions replace those of CUDA and NCCL.
add_executable(fsdpc-standin-tests BackendTest.cpp RulesTest.cpp)
target_link_libraries(fsdpc-standin-tests PRIVATE fsdpc_cuda_standin fsdpc_communicator_tests fsdpc_cuda fsdpc_cuda_toolkit)
set_target_properties(fsdpc-standin-tests PROPERTIES
  BUILD_WITH_INSTALL_RPATH ON INSTALL_RPATH "$ORIGIN/../lib/standin;$ORIGIN/../lib;$ORIGIN/../lib/torch")
