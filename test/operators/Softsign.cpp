// A user's C++ extension: an operator and its derivative. The tests register the shapes and the autograd formula.
#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>
#include <torch/library.h>

#include <cmath>
#include <cstdint>

namespace {

at::Tensor softsign(const at::Tensor &input, double width) {
  TORCH_CHECK(width > 0, "softsign needs a positive width");
  const at::Tensor dense = input.contiguous();
  at::Tensor result = at::empty(dense.sizes(), dense.options());
  const auto *from = dense.const_data_ptr<float>();
  auto *to = result.mutable_data_ptr<float>();
  for (int64_t i = 0; i < dense.numel(); ++i)
    to[i] = from[i] / (static_cast<float>(width) + std::abs(from[i]));
  return result;
}

at::Tensor softsignBackward(const at::Tensor &gradient, const at::Tensor &input, double width) {
  return gradient.mul(width).div(input.abs().add(width).square()).contiguous();
}

} // namespace

TORCH_LIBRARY(extension, library) {
  library.def("softsign(Tensor input, float width) -> Tensor");
  library.def("softsign_backward(Tensor gradient, Tensor input, float width) -> Tensor");
}

TORCH_LIBRARY_IMPL(extension, CPU, library) {
  library.impl("softsign", &softsign);
  library.impl("softsign_backward", &softsignBackward);
}
