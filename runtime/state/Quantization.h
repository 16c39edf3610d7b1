#pragma once

// Quantised weights on the host. Their values are those of bitsandbytes.

#include "runtime/state/Manifest.h"
#include "runtime/support/Dtype.h"

#include <functional>

namespace fsdpc {

/// Fills a list with a weight's elements from some index on.
using ReadValues = std::function<void(int64_t, std::span<float>)>;

/// The bytes of a weight, which it reads once and in pieces. They depend on nothing but its values. It throws, with the
/// weight's `name`, if one is not finite.
std::vector<std::byte> quantize(const Quantized &form, const std::string &name, const ReadValues &read);

/// Writes `count` of a weight's elements from `first` on, in the dtype of `form`.
void dequantize(const Quantized &form, std::span<const std::byte> bytes, int64_t first, int64_t count,
                std::byte *values);

/// The bytes of a whole tensor as a state dict has them. `converted` holds them if they differ from the stored ones.
std::span<const std::byte> valuesOf(const TensorInfo &info, std::span<const std::byte> stored,
                                    std::vector<std::byte> &converted);

} // namespace fsdpc
