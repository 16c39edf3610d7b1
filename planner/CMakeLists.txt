# The built-in machines and the report's page go into the compiler as text.
foreach(file machines/cpu.json machines/a100.json machines/h100.json machines/rtx4090.json Report.html)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${file})
  file(READ ${file} text)
  file(CONFIGURE OUTPUT ${file}.inc CONTENT "R\"embedded(@text@)embedded\"\n" @ONLY)
endforeach()

add_library(fsdpc_planner STATIC
  Alternatives.cpp
  Costs.cpp
  Defaults.cpp
  Machine.cpp
  Memory.cpp
  Pins.cpp
  Placement.cpp
  Report.cpp
  Schedule.cpp
  Search.cpp
  Simulate.cpp
  Sizes.cpp
  Space.cpp
  Summary.cpp
  Table.cpp
  Trace.cpp)
target_include_directories(fsdpc_planner SYSTEM PUBLIC ${LLVM_INCLUDE_DIRS} PRIVATE ${PROJECT_BINARY_DIR})
# Hosts that plan apart must round alike.
target_compile_options(fsdpc_planner PRIVATE $<$<CONFIG:Release>:-O2> -ffp-contract=off)
target_link_libraries(fsdpc_planner PUBLIC fsdpc_llvm)
