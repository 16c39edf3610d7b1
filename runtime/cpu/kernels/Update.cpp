#include "runtime/cpu/kernels/Kernels.h"
#include "runtime/cpu/kernels/Vector.h"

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

/// Calls `visit(i, scaled gradient)` in one vectorised pass, and returns the sum of the squares.
template <typename Real, typename Visit>
[[gnu::always_inline]] inline Real forEachGradient(Chunk chunk, Real scale, Visit visit) {
  const Real *gradients = chunk.of<Real>(chunk.range.gradients);
  const int64_t count = chunk.count;
  Real squares = 0;
#pragma omp simd reduction(+ : squares)
  for (int64_t i = 0; i < count; ++i) {
    const Real gradient = gradients[i] * scale;
    squares += gradient * gradient;
    visit(i, gradient);
  }
  return squares;
}

template <typename Real> [[gnu::always_inline]] inline Real stepAs(Chunk chunk, Real *weights, Real scale) {
  const auto c = chunk.range.step->coefficients.as<Real>();
  auto *gradients = chunk.of<Real>(chunk.range.gradients);
  auto *first = chunk.of<Real>(chunk.range.first);
  auto *second = chunk.of<Real>(chunk.range.second);
  switch (chunk.range.step->rule) {
  case UpdateRule::Adam:
    return forEachGradient(chunk, scale, [=](int64_t i, Real gradient) __attribute__((always_inline)) {
      weights[i] = c.moved(weights[i], c.adamDirection(c.withDecay(gradient, weights[i]), first[i], second[i]));
    });
  case UpdateRule::Momentum:
    return forEachGradient(chunk, scale, [=](int64_t i, Real gradient) __attribute__((always_inline)) {
      weights[i] = c.moved(weights[i], c.momentumDirection(c.withDecay(gradient, weights[i]), first[i]));
    });
  case UpdateRule::Direction:
    return forEachGradient(chunk, scale, [=](int64_t i, Real gradient) __attribute__((always_inline)) {
      gradients[i] = c.momentumDirection(gradient, first[i]);
    });
  default:
    return forEachGradient(chunk, scale, [=](int64_t i, Real gradient) __attribute__((always_inline)) {
      weights[i] = c.moved(weights[i], c.withDecay(gradient, weights[i]));
    });
  }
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

FSDPC_VECTORISED double stepChunk(Chunk chunk, double scale) {
  switch (chunk.range.dtype) {
  case at::kDouble:
    return stepAs(chunk, chunk.of<double>(chunk.range.weights), scale);
  case at::kBFloat16:
    return stepThroughMaster<at::BFloat16>(chunk, static_cast<float>(scale));
  case at::kHalf:
    return stepThroughMaster<at::Half>(chunk, static_cast<float>(scale));
  default:
    return stepAs(chunk, chunk.of<float>(chunk.range.weights), static_cast<float>(scale));
  }
}

FSDPC_VECTORISED double measureChunk(Chunk chunk, double scale) {
  const auto nothing = [](int64_t /*i*/, auto /*gradient*/) __attribute__((always_inline)) {};
  return chunk.range.dtype == at::kDouble ? forEachGradient(chunk, scale, nothing)
                                          : forEachGradient(chunk, static_cast<float>(scale), nothing);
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
