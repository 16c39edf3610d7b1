foreach(tool fsdp-opt fsdp-compile)
  add_executable(${tool} ${tool}.cpp)
  target_link_libraries(${tool} PRIVATE fsdpc_compiler)
endforeach()
