#pragma once

// Operators between a flat range of a tensor's elements, such as a rank's part, and the tensor's own shape.

#include "runtime/device/Device.h"

namespace fsdpc {

/// `part` becomes `tensor.flatten()[first : first + part.numel()]`, without a copy of the whole.
void expandPart(const at::Tensor &part, const at::Tensor &tensor, int64_t first);

/// `part` holds the elements from `first` on of a tensor of this shape. `result`, which is contiguous, becomes their
/// sum or their maximum over `dims`, with all other elements counting as 0 or as -inf.
void reducePart(const at::Tensor &result, const at::Tensor &part, int64_t first, c10::IntArrayRef shape,
                c10::IntArrayRef dims, bool takesMaximum);

/// "fsdpc.expand_part" and "fsdpc.reduce_part", on any device. It is empty for other operators.
Kernel findPartKernel(std::string_view op);

} // namespace fsdpc
