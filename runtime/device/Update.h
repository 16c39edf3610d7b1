#pragma once

#include <fsdpc/update_abi.h>

#include <any>
#include <array>
#include <cstddef>
#include <cstdint>

namespace fsdpc {

inline constexpr size_t kMaxUpdateTensors = FSDPC_UPDATE_MAX_TENSORS;

/// The generated kernel of an elementwise rule. Only the device that loaded it knows the type of `function`.
struct UpdateKernel {
  std::any function;
};

/// The same elements of the tensors of one application of a rule, such as this rank's part of a parameter.
struct UpdateRange {
  /// Appends the kernel's next tensor. The first is the gradient, in float32 or float64.
  void addTensor(void *data, int64_t bytesPerElement) {
    tensors.at(tensorCount) = data;
    elementBytes.at(tensorCount++) = static_cast<uint8_t>(bytesPerElement);
  }

  /// The `count` elements from `first` on.
  UpdateRange slice(int64_t first, int64_t count) const {
    UpdateRange part = *this;
    part.elements = count;
    for (size_t number = 0; number < tensorCount; ++number)
      part.tensors[number] = static_cast<std::byte *>(tensors[number]) + (first * elementBytes[number]);
    return part;
  }

  /// Without a kernel, only the squares of the gradient are summed.
  const UpdateKernel *kernel = nullptr;
  int64_t elements = 0;
  /// The kernel's scalar operands, in device memory.
  const double *numbers = nullptr;
  size_t tensorCount = 0;
  /// The tensors need only be aligned to their elements.
  std::array<void *, kMaxUpdateTensors> tensors = {};
  std::array<uint8_t, kMaxUpdateTensors> elementBytes = {};
};

} // namespace fsdpc
