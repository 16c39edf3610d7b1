#pragma once

#include "runtime/device/Device.h"

namespace fsdpc::cuda {

std::unique_ptr<Device> makeCudaDevice(int index);

} // namespace fsdpc::cuda
