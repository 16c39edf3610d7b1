#include "runtime/device/cpu/kernels/Kernels.h"
#include "runtime/device/cpu/kernels/Vector.h"

#include <ATen/Parallel.h>

#include <numeric>

namespace fsdpc::cpu {
namespace {

template <typename Real> [[gnu::always_inline]] inline Real sumSquaresAs(const UpdateRange &chunk, Real scale) {
  const auto *gradients = static_cast<const Real *>(chunk.tensors[0]);
  const int64_t count = chunk.elements;
  Real squares = 0;
#pragma omp simd reduction(+ : squares)
  for (int64_t i = 0; i < count; ++i)
    squares += (gradients[i] * scale) * (gradients[i] * scale);
  return squares;
}

FSDPC_VECTORISED double sumSquares(const UpdateRange &chunk, double scale) {
  return chunk.elementBytes[0] == sizeof(double) ? sumSquaresAs(chunk, scale)
                                                 : sumSquaresAs(chunk, static_cast<float>(scale));
}

} // namespace

double update(std::span<const UpdateRange> ranges, double scale, double sum) {
  std::vector<double> partial;
  for (const UpdateRange &range : ranges) {
    auto *kernel = range.kernel != nullptr ? std::any_cast<fsdpc_update_kernel *>(range.kernel->function) : nullptr;
    partial.resize((range.elements + kUpdateChunkElements - 1) / kUpdateChunkElements);
    at::parallel_for(0, std::ssize(partial), 2, [&](int64_t begin, int64_t end) {
      for (int64_t number = begin; number < end; ++number) {
        const int64_t first = number * kUpdateChunkElements;
        const UpdateRange chunk = range.slice(first, std::min(kUpdateChunkElements, range.elements - first));
        partial[number] = kernel != nullptr ? kernel(chunk.tensors.data(), chunk.numbers, scale, chunk.elements)
                                            : sumSquares(chunk, scale);
      }
    });
    sum = std::accumulate(partial.begin(), partial.end(), sum);
  }
  return sum;
}

} // namespace fsdpc::cpu
