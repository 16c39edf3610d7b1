#include "runtime/device/cpu/kernels/Kernels.h"
#include "runtime/device/cpu/kernels/Vector.h"

#include <ATen/Parallel.h>
#include <ATen/ops/from_blob.h>

namespace fsdpc::cpu {
namespace {

/// Returns the logarithm of the sum of the exponentials. The row becomes `share` times its softmax.
FSDPC_VECTORISED double softmaxInPlace(float *row, int64_t count, float share) {
  // Each run is summed in float32 and the runs in float64, since a vocabulary may be large.
  constexpr int64_t kRun = 2048;
  float largest = -std::numeric_limits<float>::infinity();
#pragma omp simd reduction(max : largest)
  for (int64_t i = 0; i < count; ++i)
    largest = row[i] > largest ? row[i] : largest;
  double total = 0;
  for (int64_t first = 0; first < count; first += kRun) {
    const int64_t end = std::min(first + kRun, count);
    float sum = 0;
#pragma omp simd reduction(+ : sum)
    for (int64_t i = first; i < end; ++i) {
      row[i] = vectorExp(row[i] - largest);
      sum += row[i];
    }
    total += sum;
  }
  const auto scale = static_cast<float>(share / total);
#pragma omp simd
  for (int64_t i = 0; i < count; ++i)
    row[i] *= scale;
  return largest + std::log(total);
}

} // namespace

void rowLoss(const at::Tensor &logits, const at::Tensor &labels, int64_t ignored, bool wantsGradient,
             const at::Tensor &losses) {
  const auto labelOf = labels.accessor<int64_t, 1>();
  const int64_t classes = logits.size(1);
  const bool isFloat = logits.scalar_type() == at::kFloat;
  at::parallel_for(0, logits.size(0), 1, [&](int64_t begin, int64_t end) {
    // Other dtypes are widened a row at a time, which stays in the cache.
    std::vector<float> storage(isFloat ? 0 : classes);
    const at::Tensor widened = at::from_blob(storage.data(), {std::ssize(storage)}, at::kFloat);
    for (int64_t number = begin; number < end; ++number) {
      const int64_t label = labelOf[number];
      const bool counts = label != ignored;
      TORCH_CHECK_INDEX(!counts || (label >= 0 && label < classes), "the label ", label, " is outside the ", classes,
                        " classes");
      auto *row = (isFloat ? logits[number] : widened.copy_(logits[number])).data_ptr<float>();
      const float picked = counts ? row[label] : 0;
      const double logSumExp = softmaxInPlace(row, classes, counts ? 1 : 0);
      losses.data_ptr<double>()[number] = counts ? logSumExp - picked : 0;
      if (counts)
        row[label] -= 1;
      if (wantsGradient && !isFloat)
        logits[number].copy_(widened);
    }
  });
}

} // namespace fsdpc::cpu
