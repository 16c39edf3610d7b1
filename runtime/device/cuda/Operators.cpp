#include "runtime/device/cuda/Operators.h"

#include "runtime/device/Copies.h"
#include "runtime/device/Matmuls.h"
#include "runtime/device/cuda/Attention.h"

#include <ATen/core/ivalue.h>

namespace fsdpc::cuda {
namespace {

/// Runs an attention that has dropout at its call's seed.
Kernel seeded(Device &device, size_t dropoutArgument, Kernel kernel) {
  return [&device, dropoutArgument, kernel = std::move(kernel)](const KernelCall &call) {
    if (call.arguments[dropoutArgument].toDouble() == 0)
      return kernel(call);
    device.runSeeded(call.randomKey, [&] { kernel(call); });
    return true;
  };
}

} // namespace

Kernel findCudaKernel(std::string_view op, Device &device, const Kernels &kernels,
                      const std::function<bool()> &isCapturing) {
  AttentionChoice &choice = kernels.attentionChoice();
  if (op == "fsdpc.cuda_attention")
    return seeded(device, /*dropoutArgument=*/4,
                  [&choice, isCapturing](const KernelCall &call) { return attention(choice, isCapturing(), call); });
  if (op == "fsdpc.cuda_attention_backward")
    return seeded(device, /*dropoutArgument=*/8, [&choice, isCapturing](const KernelCall &call) {
      return attentionBackward(choice, isCapturing(), call);
    });
  if (op == "aten.sum.dim_IntList")
    return std::bind_front(&Kernels::sumColumns, &kernels);
  const Kernel made = findMatmulKernel(op, multiplyWithAten, std::bind_front(&Kernels::rowLoss, &kernels));
  return made ? made : findCopyKernel(op);
}

} // namespace fsdpc::cuda
