#pragma once

#include "runtime/cuda/GpuChoice.h"
#include "runtime/device/Device.h"

namespace fsdpc::cuda {

/// It starts no context on the GPU.
Gpu describeGpu(int index);
std::unique_ptr<Device> makeCudaDevice(int index);

} // namespace fsdpc::cuda
