#include "runtime/device/cpu/kernels/Kernels.h"
#include "runtime/device/cpu/kernels/Vector.h"

#include <ATen/Parallel.h>

#include <numeric>

namespace fsdpc::cpu {
namespace {

// Squares are summed by chunk, and the chunks in order, so the number of threads changes nothing.
constexpr int64_t kChunkElements = 1 << 14;

struct Chunk {
  const UpdateRange &range;
  int64_t start;
  int64_t count;

  template <typename Element> Element *of(void *data) const {
    return data != nullptr ? static_cast<Element *>(data) + start : nullptr;
  }
};

/// One vectorised pass, which returns the sum of the squares of the scaled gradients.
///
/// The rule is a constant, and the coefficients a local, because GCC otherwise leaves the loop scalar.
template <UpdateRule kRule, typename Real>
[[gnu::always_inline]] inline Real stepBy(Chunk chunk, Real *weights, Real scale) {
  const auto c = chunk.range.step->coefficients.as<Real>();
  auto *gradients = chunk.of<Real>(chunk.range.gradients);
  auto *first = chunk.of<Real>(chunk.range.first);
  auto *second = chunk.of<Real>(chunk.range.second);
  const int64_t count = chunk.count;
  Real squares = 0;
#pragma omp simd reduction(+ : squares)
  for (int64_t i = 0; i < count; ++i) {
    const Real gradient = gradients[i] * scale;
    squares += gradient * gradient;
    if constexpr (kRule == UpdateRule::Direction) {
      gradients[i] = c.momentumDirection(gradient, first[i]);
    } else {
      const Real weight = weights[i];
      Real direction = c.withDecay(gradient, weight);
      if constexpr (kRule == UpdateRule::Adam)
        direction = c.adamDirection(direction, first[i], second[i]);
      else if constexpr (kRule == UpdateRule::Momentum)
        direction = c.momentumDirection(direction, first[i]);
      weights[i] = c.moved(weight, direction);
    }
  }
  return squares;
}

template <typename Real> [[gnu::always_inline]] inline Real stepAs(Chunk chunk, Real *weights, Real scale) {
  switch (chunk.range.step->rule) {
  case UpdateRule::Adam:
    return stepBy<UpdateRule::Adam>(chunk, weights, scale);
  case UpdateRule::Momentum:
    return stepBy<UpdateRule::Momentum>(chunk, weights, scale);
  case UpdateRule::Direction:
    return stepBy<UpdateRule::Direction>(chunk, weights, scale);
  default:
    return stepBy<UpdateRule::Plain>(chunk, weights, scale);
  }
}

template <typename Real> [[gnu::always_inline]] inline Real measureAs(Chunk chunk, Real scale) {
  const Real *gradients = chunk.of<Real>(chunk.range.gradients);
  const int64_t count = chunk.count;
  Real squares = 0;
#pragma omp simd reduction(+ : squares)
  for (int64_t i = 0; i < count; ++i)
    squares += (gradients[i] * scale) * (gradients[i] * scale);
  return squares;
}

template <typename Narrow> [[gnu::always_inline]] inline float stepThroughMaster(Chunk chunk, float scale) {
  auto *weights = chunk.of<Narrow>(chunk.range.weights);
  auto *master = chunk.of<float>(chunk.range.master);
  for (int64_t i = 0; i < chunk.count; ++i)
    master[i] = unrounded(weights[i], master[i]);
  const float squares = stepAs(chunk, master, scale);
  for (int64_t i = 0; i < chunk.count; ++i)
    weights[i] = Narrow(master[i]);
  return squares;
}

[[gnu::always_inline]] inline float stepAndRound(Chunk chunk, float scale) {
  auto *weights = chunk.of<float>(chunk.range.weights);
  const float squares = stepAs(chunk, weights, scale);
  if (auto *rounded = chunk.of<at::BFloat16>(chunk.range.rounded);
      rounded != nullptr && chunk.range.step->rule != UpdateRule::Direction)
    for (int64_t i = 0; i < chunk.count; ++i)
      rounded[i] = at::BFloat16(weights[i]);
  return squares;
}

FSDPC_VECTORISED double stepChunk(Chunk chunk, double scale) {
  switch (chunk.range.dtype) {
  case at::kDouble:
    return stepAs(chunk, chunk.of<double>(chunk.range.weights), scale);
  case at::kBFloat16:
    return stepThroughMaster<at::BFloat16>(chunk, static_cast<float>(scale));
  case at::kHalf:
    return stepThroughMaster<at::Half>(chunk, static_cast<float>(scale));
  default:
    return stepAndRound(chunk, static_cast<float>(scale));
  }
}

FSDPC_VECTORISED double measureChunk(Chunk chunk, double scale) {
  return chunk.range.dtype == at::kDouble ? measureAs(chunk, scale) : measureAs(chunk, static_cast<float>(scale));
}

template <typename Visit> double sumOverChunks(std::span<const UpdateRange> ranges, Visit visit) {
  double sum = 0;
  std::vector<double> partial;
  for (const UpdateRange &range : ranges) {
    partial.resize((range.elements + kChunkElements - 1) / kChunkElements);
    at::parallel_for(0, std::ssize(partial), 2, [&](int64_t begin, int64_t end) {
      for (int64_t chunk = begin; chunk < end; ++chunk) {
        const int64_t start = chunk * kChunkElements;
        partial[chunk] = visit(Chunk{range, start, std::min(kChunkElements, range.elements - start)});
      }
    });
    sum = std::accumulate(partial.begin(), partial.end(), sum);
  }
  return sum;
}

} // namespace

double update(std::span<const UpdateRange> ranges, double scale) {
  return sumOverChunks(ranges, [&](Chunk chunk) { return stepChunk(chunk, scale); });
}

double sumSquares(std::span<const UpdateRange> ranges, double scale) {
  return sumOverChunks(ranges, [&](Chunk chunk) { return measureChunk(chunk, scale); });
}

} // namespace fsdpc::cpu
