add_library(fsdpc_ptx SHARED Arithmetic.cpp CApi.cpp Decode.cpp Launch.cpp Memory.cpp Parse.cpp)
# An instruction's rounding mode is set in the processor while it runs.
target_compile_options(fsdpc_ptx PRIVATE -O2 -frounding-math -fno-math-errno)
