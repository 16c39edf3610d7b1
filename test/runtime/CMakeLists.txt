set(FSDPC_GOOGLETEST_SOURCE "" CACHE PATH "GoogleTest's source, for a host that does not have it installed")
if(FSDPC_GOOGLETEST_SOURCE)
  add_subdirectory(${FSDPC_GOOGLETEST_SOURCE} googletest EXCLUDE_FROM_ALL SYSTEM)
else()
  find_package(GTest REQUIRED)
endif()
add_compile_options(-O0)

add_executable(fsdpc-runtime-tests
  AtenOperatorTest.cpp
  CpuDeviceTest.cpp
  DataTest.cpp
  GemmTest.cpp
  JobTest.cpp
  KernelsTest.cpp
  MatmulsTest.cpp
  OffloadTest.cpp
  PartsTest.cpp
  RulesTest.cpp
  SafetensorsTest.cpp
  SettingsTest.cpp
  ShufflesTest.cpp)
# These fork their ranks, so they need a process that has used neither threads nor CUDA.
add_library(fsdpc_communicator_tests OBJECT CommunicatorTest.cpp DeclaredStateTest.cpp Ranks.cpp)
target_link_libraries(fsdpc_communicator_tests PUBLIC fsdpc_runtime GTest::gmock_main)
add_executable(fsdpc-communicator-tests $<TARGET_OBJECTS:fsdpc_communicator_tests>)
foreach(tests fsdpc-runtime-tests fsdpc-communicator-tests)
  target_link_libraries(${tests} PRIVATE fsdpc_runtime GTest::gmock_main)
  set_target_properties(${tests} PROPERTIES
    BUILD_WITH_INSTALL_RPATH ON INSTALL_RPATH "$ORIGIN/../lib;$ORIGIN/../lib/torch")
endforeach()

if(TARGET fsdpc_cuda)
  set_property(SOURCE Ranks.cpp APPEND PROPERTY COMPILE_DEFINITIONS FSDPC_HAS_CUDA)
  target_sources(fsdpc-runtime-tests PRIVATE CudaAttentionTest.cpp)
  target_link_libraries(fsdpc-runtime-tests PRIVATE fsdpc_cuda_logic)
  if(FSDPC_BUILD_COMPILER)
    target_sources(fsdpc-runtime-tests PRIVATE CudaKernelsTest.cpp)
    target_compile_definitions(fsdpc-runtime-tests PRIVATE
      FSDPC_KERNEL_IMAGE="${PROJECT_BINARY_DIR}/runtime/Kernels.fatbin")
    target_link_libraries(fsdpc-runtime-tests PRIVATE fsdpc_ptx)
    add_dependencies(fsdpc-runtime-tests fsdpc_cuda)
  endif()
  target_link_libraries(fsdpc-communicator-tests PRIVATE -Wl,--push-state,--no-as-needed fsdpc_cuda -Wl,--pop-state)
endif()

# The stand-in has the interface of CUDA 13.
if(TARGET fsdpc_cuda AND FSDPC_CUDART MATCHES "\\.13$")
  add_subdirectory(../cuda cuda)
endif()
