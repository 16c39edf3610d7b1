#pragma once

#include "runtime/device/Device.h"

#include <cuda.h>

namespace fsdpc::cuda {

/// Loads a program's PTX on the current GPU. Its kernels, by their names, launch on `stream`.
std::map<std::string, Kernel> loadGeneratedKernels(const GeneratedCode &code, CUstream stream);

} // namespace fsdpc::cuda
