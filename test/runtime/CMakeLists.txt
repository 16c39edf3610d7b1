find_package(GTest REQUIRED)

add_executable(fsdpc-runtime-tests
  AtenOperatorTest.cpp
  CommunicatorTest.cpp
  CpuDeviceTest.cpp
  DataTest.cpp
  KernelsTest.cpp
  SafetensorsTest.cpp
  SettingsTest.cpp)
target_link_libraries(fsdpc-runtime-tests PRIVATE fsdpc_runtime GTest::gmock_main)
target_compile_options(fsdpc-runtime-tests PRIVATE -O0)
set_target_properties(fsdpc-runtime-tests PROPERTIES
  BUILD_WITH_INSTALL_RPATH ON INSTALL_RPATH "$ORIGIN/../lib;$ORIGIN/../lib/torch")
