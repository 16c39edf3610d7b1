#pragma once

#include "runtime/device/Device.h"

namespace fsdpc {

/// A CPU device that is as unforgiving as a GPU, so that what would go wrong there goes wrong here.
///
/// Its streams start their work after random delays, memory that nothing may read is filled with NaN,
/// a download arrives only when it is waited for, and a steady step is recorded and replayed.
std::unique_ptr<Device> makeStressDevice(std::string_view gemm = "auto");

} // namespace fsdpc
