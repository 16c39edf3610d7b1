#include "runtime/cuda/Operators.h"

#include "runtime/cuda/Attention.h"
#include "runtime/device/Copies.h"
#include "runtime/device/Products.h"

#include <ATen/core/ivalue.h>

namespace fsdpc::cuda {
namespace {

/// Runs an attention that has dropout at its call's seed.
Kernel seeded(Device &device, Kernel kernel) {
  return [&device, kernel = std::move(kernel)](const KernelCall &call) {
    constexpr size_t kDropoutArgument = 4;
    if (call.arguments[kDropoutArgument].toDouble() == 0)
      return kernel(call);
    device.runSeeded(call.randomKey, [&] { kernel(call); });
    return true;
  };
}

} // namespace

Kernel findCudaKernel(std::string_view op, Device &device, const Kernels & /*kernels*/,
                      const std::function<bool()> &isCapturing) {
  if (op == "fsdpc.flash_attention")
    return seeded(device, flashAttention);
  if (op == "fsdpc.flash_attention_backward")
    return flashAttentionBackward;
  if (op == "fsdpc.efficient_attention")
    return seeded(device, [isCapturing](const KernelCall &call) { return efficientAttention(isCapturing(), call); });
  if (op == "fsdpc.efficient_attention_backward")
    return [isCapturing](const KernelCall &call) { return efficientAttentionBackward(isCapturing(), call); };
  const Kernel made = findProductKernel(op, multiplyWithAten, rowLossWithAten);
  return made ? made : findCopyKernel(op);
}

} // namespace fsdpc::cuda
