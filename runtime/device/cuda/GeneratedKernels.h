#pragma once

#include "runtime/device/Device.h"

#include <cuda.h>

namespace fsdpc::cuda {

/// Loads a program's PTX on the current GPU. Calls launch on `stream`, and each update kernel is a `LoadedKernel`.
LoadedCode loadGeneratedKernels(const GeneratedCode &code, CUstream stream);

} // namespace fsdpc::cuda
