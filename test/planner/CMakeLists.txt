if(NOT TARGET GTest::gmock_main)
  find_package(GTest REQUIRED)
endif()
add_executable(fsdpc-planner-tests
  AlternativesTest.cpp InputsTest.cpp OffloadTest.cpp ScheduleTest.cpp SearchTest.cpp SimulateTest.cpp)
target_compile_options(fsdpc-planner-tests PRIVATE -O0)
target_link_libraries(fsdpc-planner-tests PRIVATE fsdpc_planner GTest::gmock_main)
