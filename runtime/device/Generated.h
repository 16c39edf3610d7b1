#pragma once

#include "runtime/device/Device.h"

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>

namespace fsdpc {

/// A call of `fsdpc.kernel`, whose arguments are (name, two sizes, numbers..., tensors...).
struct GeneratedCall {
  explicit GeneratedCall(const KernelCall &call) : extent{call.arguments[1].toInt(), call.arguments[2].toInt()} {
    for (const c10::IValue &argument : call.arguments.subspan(3)) {
      if (argument.isTensor())
        tensors.push_back(argument.toTensor().data_ptr());
      else
        numbers.push_back(argument.toInt());
    }
    for (const at::Tensor &result : call.results)
      tensors.push_back(result.data_ptr());
  }

  /// On the CPU, the rows and the columns. On a GPU, the blocks and the threads of each.
  std::array<int64_t, 2> extent;
  c10::SmallVector<int64_t, 16> numbers;
  c10::SmallVector<void *, 32> tensors;
};

} // namespace fsdpc
