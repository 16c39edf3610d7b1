#pragma once

#include "runtime/device/Device.h"

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>

namespace fsdpc {

/// A call of `fsdpc.kernel`, whose arguments are (name, rows, columns, whether it reduces, numbers..., tensors...).
struct GeneratedCall {
  explicit GeneratedCall(const KernelCall &call)
      : rows(call.arguments[1].toInt()), elements(rows * call.arguments[2].toInt()),
        reduces(call.arguments[3].toBool()) {
    for (const c10::IValue &argument : call.arguments.subspan(4)) {
      if (argument.isTensor())
        tensors.push_back(argument.toTensor().data_ptr());
      else
        numbers.push_back(argument.toInt());
    }
    for (const at::Tensor &result : call.results)
      tensors.push_back(result.data_ptr());
  }

  int64_t rows;
  int64_t elements;
  bool reduces;
  c10::SmallVector<int64_t, 16> numbers;
  c10::SmallVector<void *, 32> tensors;
};

} // namespace fsdpc
