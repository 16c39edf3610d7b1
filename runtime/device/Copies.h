#pragma once

#include "runtime/device/Device.h"

namespace fsdpc {

/// Any device's kernel for an operator that only moves data, and that ATen would run into a temporary first, or for one
/// of Parts.h. It is empty for all others.
Kernel findCopyKernel(std::string_view op);

} // namespace fsdpc
