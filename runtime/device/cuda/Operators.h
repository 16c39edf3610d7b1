#pragma once

#include "runtime/device/cuda/Kernels.h"

namespace fsdpc::cuda {

/// As `Device::findKernel`, for a GPU. `isCapturing` tells whether the device is recording a graph.
Kernel findCudaKernel(std::string_view op, Device &device, const Kernels &kernels,
                      const std::function<bool()> &isCapturing);

} // namespace fsdpc::cuda
