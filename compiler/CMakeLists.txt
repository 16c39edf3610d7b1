add_library(fsdpc_compiler STATIC Compile.cpp Emit.cpp Link.cpp ModelText.cpp Overwrites.cpp Pipeline.cpp PlanReport.cpp)
target_link_libraries(fsdpc_compiler PUBLIC fsdpc_passes)
