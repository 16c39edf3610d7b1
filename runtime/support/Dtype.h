#pragma once

#include "schema/Dtype.h"

// This part of PyTorch needs no library, and is the same in every release.
#include <torch/headeronly/core/ScalarType.h>

#include <optional>
#include <string_view>

namespace fsdpc {

using schema::bytesOf;
using schema::Dtype;

/// PyTorch's name, such as "float32".
std::string_view nameOf(Dtype dtype);
std::optional<Dtype> dtypeNamed(std::string_view name);

/// The name in safetensors files, such as "F32".
std::string_view safetensorsNameOf(Dtype dtype);
std::optional<Dtype> dtypeInSafetensors(std::string_view name);

/// Whether it is a float of 16 bits.
inline bool isNarrow(Dtype dtype) { return dtype == Dtype::BFloat16 || dtype == Dtype::Half; }
/// The dtype of the gradients of such weights.
inline Dtype gradientDtypeOf(Dtype weights) { return isNarrow(weights) ? Dtype::Float : weights; }

} // namespace fsdpc
