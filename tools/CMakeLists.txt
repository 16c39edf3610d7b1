if(FSDPC_BUILD_COMPILER)
  foreach(tool fsdp-opt fsdp-compile)
    add_executable(${tool} ${tool}.cpp)
    target_link_libraries(${tool} PRIVATE fsdpc_compiler)
  endforeach()
endif()

add_executable(fsdp-ckpt fsdp-ckpt.cpp)
target_link_libraries(fsdp-ckpt PRIVATE fsdpc_runtime)
set_target_properties(fsdp-ckpt PROPERTIES
  BUILD_WITH_INSTALL_RPATH ON INSTALL_RPATH "$ORIGIN/../lib;$ORIGIN/../lib/torch")
