#pragma once

#include "runtime/comm/Communicator.h"
#include "runtime/device/Device.h"

namespace fsdpc {

/// Carries a device's collectives through copies in host memory. It is slow, and waits for the
/// collective's stream, but unlike NCCL it lets several ranks share a GPU.
std::unique_ptr<Communicator> stageThrough(std::shared_ptr<Communicator> host, Device &device);

} // namespace fsdpc
