# The programs go into bin, and the runtime into lib/fsdpc. A wheel has the same layout inside the package, but with a
# runtime for each release of PyTorch, in folders under lib/fsdpc.

set(FSDPC_INSTALL_RUNTIME_DIR lib/fsdpc CACHE STRING "Where the runtime is installed, under the prefix")
set(libraries ${FSDPC_INSTALL_RUNTIME_DIR})
foreach(target fsdp-opt fsdp-compile fsdp-ckpt fsdpc_runtime fsdpc_main fsdpc_onednn_loader fsdpc_cuda)
  if(TARGET ${target})
    install(TARGETS ${target} RUNTIME DESTINATION bin LIBRARY DESTINATION ${libraries} ARCHIVE DESTINATION ${libraries})
  endif()
endforeach()
install(FILES ${CMAKE_LIBRARY_OUTPUT_DIRECTORY}/torch-version DESTINATION ${libraries})
install(DIRECTORY runtime/include/ DESTINATION include)
if(FSDPC_WHEEL)
  return()
endif()

# The links to the PyTorch that it was built for.
file(GLOB cuda_links ${CMAKE_LIBRARY_OUTPUT_DIRECTORY}/libcudart.so.* ${CMAKE_LIBRARY_OUTPUT_DIRECTORY}/libnccl.so.*)
foreach(link ${CMAKE_LIBRARY_OUTPUT_DIRECTORY}/torch ${cuda_links})
  install(CODE "file(INSTALL [[${link}]] DESTINATION \"\${CMAKE_INSTALL_PREFIX}/${libraries}\")")
endforeach()

include(CMakePackageConfigHelpers)
write_basic_package_version_file(${PROJECT_BINARY_DIR}/fsdpcConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES cmake/fsdpcConfig.cmake ${PROJECT_BINARY_DIR}/fsdpcConfigVersion.cmake DESTINATION lib/cmake/fsdpc)
