#include "runtime/exec/Orthogonalize.h"

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>
#include <ATen/ops/addmm.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/mm.h>

namespace fsdpc {

void orthogonalize(const at::Tensor &matrix, const GroupSettings &group, Device &device) {
  const Kernel multiply = device.findKernel("aten.mm");
  const Kernel multiplyAndAdd = device.findKernel("aten.addmm");
  // keep * base + take * left * base
  const auto blend = [&](const at::Tensor &left, const at::Tensor &base, double keep, double take) {
    at::Tensor result = at::empty(base.sizes(), base.options());
    const std::array<c10::IValue, 5> arguments = {base, left, base, keep, take};
    if (!multiplyAndAdd || !multiplyAndAdd({arguments, {&result, 1}}))
      at::addmm_out(result, base, left, base, keep, take);
    return result;
  };

  // The Gram matrix is taken along the shorter side.
  const at::Tensor wide = matrix.size(0) > matrix.size(1) ? matrix.t() : matrix;
  at::Tensor estimate = wide.to(at::kBFloat16);
  estimate.div_(estimate.norm().clamp_min(group.eps));
  at::Tensor gram = at::empty({wide.size(0), wide.size(0)}, estimate.options());
  for (int64_t iteration = 0; iteration < group.nsSteps; ++iteration) {
    const std::array<c10::IValue, 2> factors = {estimate, estimate.t()};
    if (!multiply || !multiply({factors, {&gram, 1}}))
      at::mm_out(gram, estimate, estimate.t());
    estimate = blend(blend(gram, gram, group.nsB, group.nsC), estimate, group.nsA, 1);
  }
  wide.copy_(estimate);
}

} // namespace fsdpc
