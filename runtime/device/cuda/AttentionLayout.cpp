#include "runtime/device/cuda/AttentionLayout.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>

namespace fsdpc::cuda {
namespace {

constexpr uintptr_t kAlignedBytes = 16;

bool isAligned(const at::Tensor &tensor) {
  for (int64_t dim = 0; dim < 3; ++dim)
    if (tensor.stride(dim) % kAlignedElements != 0 || (tensor.stride(dim) == 0 && tensor.size(dim) > 1))
      return false;
  return tensor.stride(3) == 1 && tensor.size(3) % kAlignedElements == 0 &&
         reinterpret_cast<uintptr_t>(tensor.const_data_ptr()) % kAlignedBytes == 0;
}

} // namespace

at::Tensor tokenMajorCopy(const at::Tensor &tensor, int64_t repeats) {
  const int64_t width = tensor.size(3);
  const int64_t padded = roundUp(width, kAlignedElements);
  const std::array shape = {tensor.size(0), tensor.size(2), tensor.size(1), repeats, padded};
  const at::Tensor copy = padded == width ? at::empty(shape, tensor.options()) : at::zeros(shape, tensor.options());
  copy.narrow(4, 0, width).copy_(tensor.transpose(1, 2).unsqueeze(3));
  return copy.flatten(2, 3).transpose(1, 2);
}

at::Tensor prepareInput(const at::Tensor &tensor) {
  // A dimension of size 1 may have any stride in a plan, but cuDNN reads that too.
  c10::DimVector strides(tensor.strides());
  for (const auto &[dim, inner] : {std::pair(1, 3), {2, 1}, {0, 2}})
    if (tensor.size(dim) == 1)
      strides[dim] = std::max(strides[inner] * tensor.size(inner), dim == 0 ? strides[1] * tensor.size(1) : 0);
  const at::Tensor same = tensor.as_strided(tensor.sizes(), strides);
  return isAligned(same) ? same : tokenMajorCopy(tensor);
}

at::Tensor prepareOutput(const at::Tensor &tensor) {
  return tensor.transpose(1, 2).is_contiguous() ? prepareInput(tensor) : tokenMajorCopy(tensor);
}

at::Tensor shapedAs(const at::Tensor &result, const at::Tensor &computed) {
  const at::Tensor used = computed.narrow(3, 0, result.size(3));
  return used.size(1) == result.size(1) ? used : used.unflatten(1, {result.size(1), -1}).sum(2);
}

} // namespace fsdpc::cuda
