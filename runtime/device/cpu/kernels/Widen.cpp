#include "runtime/device/cpu/kernels/Kernels.h"
#include "runtime/support/Dtype.h"

#include <ATen/ops/empty_like.h>

namespace fsdpc::cpu {
namespace {

bool isNarrowTensor(const at::Tensor &tensor) { return tensor.defined() && isNarrow(tensor.scalar_type()); }

/// What is broadcast stays so.
at::Tensor widened(const at::Tensor &tensor) {
  at::Tensor distinct = tensor;
  for (int64_t dim = 0; dim < tensor.dim(); ++dim)
    if (tensor.stride(dim) == 0 && tensor.size(dim) > 1)
      distinct = distinct.narrow(dim, 0, 1);
  return distinct.to(at::kFloat).expand(tensor.sizes());
}

} // namespace

bool inFloat(const Kernel &kernel, const KernelCall &call) {
  if (std::ranges::none_of(call.results, isNarrowTensor))
    return kernel(call);
  std::vector<c10::IValue> arguments(call.arguments.begin(), call.arguments.end());
  for (c10::IValue &argument : arguments)
    if (argument.isTensor() && isNarrowTensor(argument.toTensor()))
      argument = widened(argument.toTensor());
  std::vector<at::Tensor> results(call.results.begin(), call.results.end());
  for (at::Tensor &result : results)
    if (isNarrowTensor(result))
      result = at::empty_like(result, at::kFloat);
  if (!kernel({arguments, results, call.seed}))
    return false;
  for (size_t number = 0; number < results.size(); ++number)
    if (isNarrowTensor(call.results[number]))
      call.results[number].copy_(results[number]);
  return true;
}

} // namespace fsdpc::cpu
