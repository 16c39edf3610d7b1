#pragma once

#include "runtime/device/Device.h"

namespace fsdpc::cuda {

/// What a process sees of a GPU.
struct Gpu {
  std::string name;
  std::string uuid;
  /// Such as 90.
  int arch = 0;
};

/// It starts no context on the GPU.
Gpu describeGpu(int index);
std::unique_ptr<Device> makeCudaDevice(int index);

} // namespace fsdpc::cuda
