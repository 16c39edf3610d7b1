#include "runtime/device/Copies.h"

#include "runtime/device/Parts.h"

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>

namespace fsdpc {
namespace {

bool copy(const KernelCall &call) {
  call.results[0].copy_(call.arguments[0].toTensor());
  return true;
}

bool sliceBackward(const KernelCall &call) {
  const auto &arguments = call.arguments;
  call.results[0].zero_();
  call.results[0]
      .slice(arguments[2].toInt(), arguments[3].toInt(), arguments[4].toInt(), arguments[5].toInt())
      .copy_(arguments[0].toTensor());
  return true;
}

} // namespace

Kernel findCopyKernel(std::string_view op) {
  if (op == "aten.clone" || op == "aten._to_copy")
    return copy;
  return op == "aten.slice_backward" ? Kernel(sliceBackward) : findPartKernel(op);
}

} // namespace fsdpc
