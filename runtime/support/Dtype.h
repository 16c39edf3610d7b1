#pragma once

#include <c10/core/ScalarType.h>

#include <optional>
#include <string_view>

namespace fsdpc {

using Dtype = c10::ScalarType;

/// PyTorch's name, such as "float32".
std::string_view nameOf(Dtype dtype);
std::optional<Dtype> dtypeNamed(std::string_view name);

/// The name in safetensors files, such as "F32".
std::string_view safetensorsNameOf(Dtype dtype);
std::optional<Dtype> dtypeInSafetensors(std::string_view name);

inline int64_t bytesOf(Dtype dtype, int64_t elements = 1) {
  return elements * static_cast<int64_t>(c10::elementSize(dtype));
}

} // namespace fsdpc
