#pragma once

// Tensors of [batch, heads, tokens, width] in the layouts that ATen's fused attention kernels take.

#include <ATen/core/Tensor.h>

namespace fsdpc::cuda {

/// What the kernels need widths and strides to be multiples of.
inline constexpr int64_t kAlignedElements = 8;

inline int64_t roundUp(int64_t value, int64_t multiple) { return (value + multiple - 1) / multiple * multiple; }

/// A copy that is dense, with the heads of a token adjacent. Each head comes `repeats` times, and zeros fill the width
/// up, which changes no score.
at::Tensor tokenMajorCopy(const at::Tensor &tensor, int64_t repeats = 1);
/// Undoes `tokenMajorCopy`. The gradients of a repeated head add up.
at::Tensor shapedAs(const at::Tensor &result, const at::Tensor &computed);

/// A query, key or value as the kernels take it.
at::Tensor prepareInput(const at::Tensor &tensor);
/// The output or its gradient, for backward. They must always have the same layout, since ATen keeps cuDNN's plans by
/// the layouts of the other operands alone.
at::Tensor prepareOutput(const at::Tensor &tensor);

} // namespace fsdpc::cuda
