#pragma once

// Attention through ATen's fused CUDA kernels. This uses no CUDA header, so that tests can stand in for those.

#include "runtime/device/Device.h"

namespace fsdpc::cuda {

/// Arguments and results are those of `fsdpc.attention` and its backward, but the seed has two elements.
/// Forward draws from ATen's generator, which must be at the start of the call's seed.
bool flashAttention(const KernelCall &call);
bool flashAttentionBackward(const KernelCall &call);

/// For masks, float32, and what else flash attention does not take. Its kernels keep their random
/// state on the device during a capture, and otherwise on the host.
bool efficientAttention(bool isCapturing, const KernelCall &call);
bool efficientAttentionBackward(bool isCapturing, const KernelCall &call);

} // namespace fsdpc::cuda
