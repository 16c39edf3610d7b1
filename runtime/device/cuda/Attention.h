#pragma once

// Attention through ATen's fused CUDA kernels. This uses no CUDA header, so that tests can stand in for those.

#include "runtime/device/Device.h"
#include "runtime/device/cuda/AttentionChoice.h"

namespace fsdpc::cuda {

/// Arguments and results are those of `fsdpc.attention` and its backward, but the seed has two elements.
/// Both may draw from ATen's generator, which must be at the start of the call's seed. `isCapturing` tells whether
/// the call goes into a CUDA graph.
bool attention(AttentionChoice &choice, bool isCapturing, const KernelCall &call);
bool attentionBackward(AttentionChoice &choice, bool isCapturing, const KernelCall &call);

} // namespace fsdpc::cuda
