#pragma once

#include "runtime/device/Device.h"
#include "runtime/state/Settings.h"

namespace fsdpc {

/// Muon's Newton-Schulz iteration, in place. Like torch.optim.Muon's, it works in bfloat16.
void orthogonalize(const at::Tensor &matrix, const GroupSettings &group, Device &device);

} // namespace fsdpc
