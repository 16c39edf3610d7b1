#pragma once

// The operators that the compiler makes out of matmuls, on any device's matmul.

#include "runtime/device/Device.h"

namespace fsdpc {

/// out = a * b or, with `adds`, out += a * b. `out` is row-major, and may be float32 where the factors are bfloat16.
using Multiply = std::function<void(const at::Tensor &out, const at::Tensor &a, const at::Tensor &b, bool adds)>;
/// Writes each row's cross-entropy to `losses`, in float64. With `wantsGradient`, it overwrites the logits with their
/// gradient. For a label outside the classes, it throws or gives a loss of minus infinity.
using RowLoss = std::function<void(const at::Tensor &logits, const at::Tensor &labels, int64_t ignored,
                                   bool wantsGradient, const at::Tensor &losses)>;

/// A `Multiply` that does not wait for the device.
void multiplyWithAten(const at::Tensor &out, const at::Tensor &a, const at::Tensor &b, bool adds);

/// Empty for any operator but these:
///
///     fsdpc.product(a, b)
///     fsdpc.add_product(addend, a, b)
///     fsdpc.add_rows(table, rows, indices, padding index)
///     fsdpc.linear_cross_entropy(input, weights, bias, labels, ignored label, which gradients)
///         -> (loss, a scratch buffer for a chunk's logits, whose rows may be padded, each row's loss,
///             the gradients of input, transposed weights and bias)
Kernel findMatmulKernel(std::string_view op, const Multiply &multiply, const RowLoss &rowLoss);

} // namespace fsdpc
