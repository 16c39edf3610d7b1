#pragma once

// Lets an ATen operator that has no `out` variant write into planned memory.

#include <ATen/core/Tensor.h>

#include <functional>
#include <span>

namespace fsdpc {

/// Runs `call`, which returns one tensor for each of `results`, and leaves their values in `results`.
///
/// While it runs, the first allocation of this thread with a result's dtype and layout gets that result's memory. What
/// `call` returns anywhere else is copied, so the values never depend on how the operator allocates.
void computeInto(std::span<const at::Tensor> results, const std::function<std::vector<at::Tensor>()> &call);

} // namespace fsdpc
