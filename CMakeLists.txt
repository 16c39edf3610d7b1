cmake_minimum_required(VERSION 3.25)
project(fsdpc VERSION 0.1.0 LANGUAGES C CXX)

option(FSDPC_BUILD_TESTS "Build the runtime's GoogleTest suite" ON)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
# fsdp-compile and the Python package find the runtime through this layout.
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
set(CMAKE_ARCHIVE_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)

add_compile_options(-Wall -Wextra)
add_compile_definitions(FSDPC_VERSION="${PROJECT_VERSION}")
include_directories(${PROJECT_SOURCE_DIR})

include(cmake/Mlir.cmake)
include(cmake/Torch.cmake)

add_subdirectory(dialects)
add_subdirectory(passes)
add_subdirectory(compiler)
add_subdirectory(runtime)
add_subdirectory(tools)
if(FSDPC_BUILD_TESTS)
  add_subdirectory(test/runtime)
endif()
