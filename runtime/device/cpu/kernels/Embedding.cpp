#include "runtime/device/cpu/kernels/Kernels.h"
#include "runtime/device/cpu/kernels/Vector.h"

namespace fsdpc::cpu {
namespace {

FSDPC_VECTORISED void addTo(float *sums, const float *values, int64_t count) {
#pragma omp simd
  for (int64_t i = 0; i < count; ++i)
    sums[i] += values[i];
}

} // namespace

bool embeddingBackward(const KernelCall &call) {
  const at::Tensor &table = call.results[0];
  const bool scalesByFrequency = call.arguments[4].toBool();
  if (table.scalar_type() != at::kFloat || !table.is_contiguous() || scalesByFrequency)
    return false;
  const at::Tensor gradients = call.arguments[0].toTensor().contiguous();
  const at::Tensor indices = call.arguments[1].toTensor().to(at::kLong).contiguous();
  const int64_t padding = call.arguments[3].toInt();
  const int64_t width = table.size(1);
  table.zero_();
  for (int64_t position = 0; position < indices.numel(); ++position) {
    const int64_t index = indices.const_data_ptr<int64_t>()[position];
    TORCH_CHECK_INDEX(index >= 0 && index < table.size(0), "index ", index, " is outside a table of ", table.size(0));
    if (index != padding)
      addTo(table.data_ptr<float>() + (index * width), gradients.const_data_ptr<float>() + (position * width), width);
  }
  return true;
}

} // namespace fsdpc::cpu
