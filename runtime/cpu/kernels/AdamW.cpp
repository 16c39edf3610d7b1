#include "runtime/cpu/kernels/Kernels.h"
#include "runtime/cpu/kernels/Vector.h"

#include <ATen/Parallel.h>

#include <numeric>

namespace fsdpc::cpu {
namespace {

// Squares are summed by chunk, and the chunks in order, so the number of threads changes nothing.
constexpr int64_t kChunkElements = 1 << 14;

FSDPC_VECTORISED double stepChunk(const AdamWRange &range, int64_t first, int64_t count, float scale) {
  const AdamWCoefficients coefficients = range.coefficients;
  const float *gradients = range.gradients + first;
  float *weights = range.weights + first;
  float *averages = range.averages + first;
  float *averageSquares = range.averageSquares + first;
  float squares = 0;
#pragma omp simd reduction(+ : squares)
  for (int64_t i = 0; i < count; ++i) {
    const float gradient = gradients[i] * scale;
    squares += gradient * gradient;
    coefficients.apply(gradient, weights[i], averages[i], averageSquares[i]);
  }
  return squares;
}

} // namespace

double adamW(std::span<const AdamWRange> ranges, double divisor) {
  const auto scale = static_cast<float>(divisor != 0 ? 1 / divisor : 0);
  double squares = 0;
  std::vector<double> partial;
  for (const AdamWRange &range : ranges) {
    partial.resize((range.elements + kChunkElements - 1) / kChunkElements);
    at::parallel_for(0, std::ssize(partial), 2, [&](int64_t begin, int64_t end) {
      for (int64_t chunk = begin; chunk < end; ++chunk) {
        const int64_t first = chunk * kChunkElements;
        partial[chunk] = stepChunk(range, first, std::min(kChunkElements, range.elements - first), scale);
      }
    });
    squares = std::accumulate(partial.begin(), partial.end(), squares);
  }
  return squares;
}

} // namespace fsdpc::cpu
