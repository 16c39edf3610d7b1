#pragma once

#include "runtime/device/Device.h"

namespace fsdpc {

inline constexpr std::string_view kCheckOperator = "fsdpc.check";

/// The kernel of `fsdpc.check(condition, parts)`. Unless the condition is true, it throws the message that the texts,
/// sizes and tensors in `parts` make up. The host waits for the condition, so that a failure leaves a GPU usable.
bool check(const KernelCall &call);

} // namespace fsdpc
