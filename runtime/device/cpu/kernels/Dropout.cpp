#include "runtime/device/cpu/kernels/Kernels.h"
#include "runtime/device/cpu/kernels/Vector.h"
#include "runtime/support/Hash.h"

#include <ATen/Parallel.h>

namespace fsdpc::cpu {
namespace {

// Each chunk has its own key, so this size is part of what a seed means.
constexpr int64_t kChunkElements = 1 << 14;

FSDPC_VECTORISED void drawMask(uint8_t *kept, int64_t count, DropoutMask mask) {
#pragma omp simd
  for (int64_t i = 0; i < count; ++i)
    kept[i] = mask.keeps(static_cast<uint32_t>(i)) ? 1 : 0;
}

FSDPC_VECTORISED void applyMask(const float *in, const uint8_t *kept, float *out, int64_t count, float scale) {
#pragma omp simd
  for (int64_t i = 0; i < count; ++i)
    out[i] = in[i] * (static_cast<float>(kept[i]) * scale);
}

/// Calls `visit(chunk, first element, count)` in parallel.
template <typename Visit> void forEachChunk(int64_t elements, Visit visit) {
  at::parallel_for(0, (elements + kChunkElements - 1) / kChunkElements, 1, [&](int64_t begin, int64_t end) {
    for (int64_t chunk = begin; chunk < end; ++chunk)
      visit(chunk, chunk * kChunkElements, std::min(kChunkElements, elements - (chunk * kChunkElements)));
  });
}

bool fitsKernel(const at::Tensor &in, const at::Tensor &mask, const at::Tensor &out) {
  return in.scalar_type() == at::kFloat && mask.scalar_type() == at::kBool && mask.is_contiguous() &&
         out.is_contiguous() && in.sizes() == out.sizes() && mask.sizes() == out.sizes();
}

} // namespace

bool dropout(const KernelCall &call) {
  const bool isTraining = call.arguments[2].toOptional<bool>().value_or(true);
  if (!isTraining || call.results.size() != 2 ||
      !fitsKernel(call.arguments[0].toTensor(), call.results[1], call.results[0]))
    return false;
  const at::Tensor in = call.arguments[0].toTensor().contiguous();
  const double probability = call.arguments[1].toDouble();
  auto *kept = static_cast<uint8_t *>(call.results[1].data_ptr());
  forEachChunk(in.numel(), [&](int64_t chunk, int64_t first, int64_t count) {
    drawMask(kept + first, count, DropoutMask(mix({call.seed, static_cast<uint64_t>(chunk)}), probability));
    applyMask(in.const_data_ptr<float>() + first, kept + first, call.results[0].data_ptr<float>() + first, count,
              DropoutMask::scaleFor(probability));
  });
  return true;
}

bool dropoutBackward(const KernelCall &call) {
  const at::Tensor &mask = call.arguments[1].toTensor();
  if (!fitsKernel(call.arguments[0].toTensor(), mask, call.results[0]))
    return false;
  const at::Tensor in = call.arguments[0].toTensor().contiguous();
  const auto scale = static_cast<float>(call.arguments[2].toDouble());
  forEachChunk(in.numel(), [&](int64_t /*chunk*/, int64_t first, int64_t count) {
    applyMask(in.const_data_ptr<float>() + first, static_cast<const uint8_t *>(mask.const_data_ptr()) + first,
              call.results[0].data_ptr<float>() + first, count, scale);
  });
  return true;
}

} // namespace fsdpc::cpu
