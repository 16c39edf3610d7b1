// Our own kernels. This file has no host code: Kernels.cpp launches them by name, through the driver.

#include "runtime/device/cuda/KernelBlocks.h"

#include <cuda_bf16.h>

#include <cfloat>

namespace fsdpc::cuda {
namespace {

/// Gives every thread the combination of all threads' values, in an order that is the same at each launch.
/// Two calls in one kernel need different types of `Combine`, since each has its own shared memory.
template <typename Value, typename Combine> __device__ Value reduceBlock(Value value, Value neutral, Combine combine) {
  __shared__ Value ofWarps[kMaxBlockThreads / kWarpThreads];
  const auto reduceWarp = [&](Value own) {
#pragma unroll
    for (int distance = kWarpThreads / 2; distance > 0; distance /= 2)
      own = combine(own, __shfl_xor_sync(~0U, own, distance));
    return own;
  };
  const unsigned lane = threadIdx.x % kWarpThreads;
  value = reduceWarp(value);
  if (lane == 0)
    ofWarps[threadIdx.x / kWarpThreads] = value;
  __syncthreads();
  return reduceWarp(lane < blockDim.x / kWarpThreads ? ofWarps[lane] : neutral);
}

template <typename Value> __device__ Value sumOverBlock(Value value) {
  return reduceBlock(value, Value{0}, [](Value a, Value b) { return a + b; });
}

/// Neighbouring elements that move in one access, or in several of 16 bytes.
template <typename T, int kCount> struct alignas(sizeof(T) * kCount) Pack {
  T values[kCount];
};

template <int kCount, typename T> __device__ Pack<T, kCount> &packAt(T *first) {
  return *reinterpret_cast<Pack<T, kCount> *>(first);
}

/// The number of elements from `first` to the next address that is a multiple of `bytes`.
template <typename T> __device__ int elementsToBoundary(const T *first, unsigned bytes) {
  return static_cast<int>(-static_cast<unsigned>(reinterpret_cast<uintptr_t>(first)) % bytes / sizeof(T));
}

/// Some elements as a head, whole packs, and a tail.
struct Split {
  __device__ Split(int elements, int beforeBoundary, int packElements)
      : head(min(elements, beforeBoundary)), packs((elements - head) / packElements),
        singles(elements - (packs * packElements)), inPacks(packs * packElements) {}

  /// The index of the n-th element that is in no pack.
  __device__ int single(int n) const { return n < head ? n : n + inPacks; }

  int head;
  int packs;
  int singles;
  int inPacks;
};

__device__ unsigned roundPair(float low, float high) {
  const __nv_bfloat162_raw pair = __floats2bfloat162_rn(low, high);
  return pair.x | (static_cast<unsigned>(pair.y) << 16);
}

// The update.

/// The arrays of one block's part of a range. Those that the step does not touch are null.
template <typename Weight, typename Real> struct Arrays {
  static constexpr bool kHasMaster = sizeof(Weight) < sizeof(Real);
  static constexpr bool kMayRound = std::is_same_v<Weight, float>;

  __device__ Arrays(const UpdateRange &range, int64_t start) : rule(range.step->rule) {
    gradients = static_cast<Real *>(range.gradients) + start;
    if (rule != UpdateRule::Plain)
      first = static_cast<Real *>(range.first) + start;
    if (rule == UpdateRule::Adam)
      second = static_cast<Real *>(range.second) + start;
    if (rule == UpdateRule::Direction)
      return;
    weights = static_cast<Weight *>(range.weights) + start;
    if (kHasMaster)
      master = range.master + start;
    if (kMayRound && range.rounded != nullptr)
      rounded = range.rounded + start;
  }

  /// Whether a pack of `count` elements can start at `index` in each of them.
  __device__ bool areAlignedAt(int index, int count) const {
    const auto fits = [&](const auto *array) {
      return array == nullptr || elementsToBoundary(array + index, count * sizeof(*array)) == 0;
    };
    return fits(first) && fits(second) && fits(weights) && fits(master) && fits(rounded);
  }

  /// Steps `kCount` elements, and returns the sum of their gradients' squares. All loads come before the first store.
  template <int kCount> __device__ Real step(int index, Real scale, const UpdateCoefficients<Real> &c) const {
    const auto load = [&]<typename T>(T *array) {
      return array != nullptr ? packAt<kCount>(array + index) : Pack<T, kCount>{};
    };
    const auto store = [&]<typename T>(T *array, const Pack<T, kCount> &pack) {
      if (array != nullptr)
        packAt<kCount>(array + index) = pack;
    };
    auto g = packAt<kCount>(gradients + index);
    auto m = load(first);
    auto v = load(second);
    auto w = load(weights);
    auto exact = load(master);
    Pack<c10::BFloat16, kCount> narrow;
    Real squares = 0;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const Real gradient = g.values[i] * scale;
      squares += gradient * gradient;
      Real weight = w.values[i];
      if constexpr (kHasMaster)
        weight = unrounded(w.values[i], exact.values[i]);
      Real direction = rule == UpdateRule::Direction ? gradient : c.withDecay(gradient, weight);
      if (rule == UpdateRule::Adam)
        direction = c.adamDirection(direction, m.values[i], v.values[i]);
      else if (rule != UpdateRule::Plain)
        direction = c.momentumDirection(direction, m.values[i]);
      weight = c.moved(weight, direction);
      g.values[i] = direction;
      w.values[i] = Weight(weight);
      exact.values[i] = static_cast<float>(weight);
      narrow.values[i] = c10::BFloat16(exact.values[i]);
    }
    store(rule == UpdateRule::Direction ? gradients : nullptr, g);
    store(first, m);
    store(second, v);
    store(weights, w);
    store(master, exact);
    store(rounded, narrow);
    return squares;
  }

  UpdateRule rule;
  Real *gradients;
  Real *first = nullptr;
  Real *second = nullptr;
  Weight *weights = nullptr;
  float *master = nullptr;
  c10::BFloat16 *rounded = nullptr;
};

template <typename Real> __device__ Real sumSquares(Real *gradients, int elements, Real scale) {
  constexpr int kCount = kVectorBytes / sizeof(Real);
  const Split split(elements, elementsToBoundary(gradients, kVectorBytes), kCount);
  const Real single = threadIdx.x < split.singles ? gradients[split.single(threadIdx.x)] * scale : 0;
  Real squares = single * single;
#pragma unroll 4
  for (int n = threadIdx.x; n < split.packs; n += kBlockThreads) {
    const auto pack = packAt<kCount>(gradients + split.head + (n * kCount));
    for (const Real gradient : pack.values)
      squares += (gradient * scale) * (gradient * scale);
  }
  return squares;
}

/// Those for float64 stay in memory, since they would take more registers than all else.
template <typename Real> __device__ decltype(auto) coefficientsOf(const UpdateStep &step) {
  if constexpr (std::is_same_v<Real, double>)
    return (step.coefficients);
  else
    return step.coefficients.as<Real>();
}

/// Returns this thread's share of the sum of squares.
template <typename Weight, typename Real>
__device__ Real updatePart(const UpdateRange &range, int64_t start, Real scale, bool changes) {
  constexpr int kCount = kVectorBytes / sizeof(Real);
  const auto elements = static_cast<int>(min(int64_t{kUpdatedPerBlock}, range.elements - start));
  if (!changes)
    return sumSquares(static_cast<Real *>(range.gradients) + start, elements, scale);
  const Arrays<Weight, Real> arrays(range, start);
  const auto &c = coefficientsOf<Real>(*range.step);
  const int head = elementsToBoundary(arrays.gradients, kVectorBytes);
  // Arrays that reach their boundaries at different elements have no packs in common.
  const Split split(elements, arrays.areAlignedAt(head, kCount) ? head : elements, kCount);
  Real squares = 0;
#pragma unroll 1
  for (int n = threadIdx.x; n < split.packs; n += kBlockThreads)
    squares += arrays.template step<kCount>(split.head + (n * kCount), scale, c);
#pragma unroll 1
  for (int n = threadIdx.x; n < split.singles; n += kBlockThreads)
    squares += arrays.template step<1>(split.single(n), scale, c);
  return squares;
}

__device__ double updateBlock(const RangeTable &table, double scale, bool changes) {
  const auto block = static_cast<int>(blockIdx.x);
  int number = 0;
  while (table.ends[number] <= block)
    ++number;
  const UpdateRange &range = table.ranges[number];
  const int64_t start = (block - (number > 0 ? table.ends[number - 1] : 0)) * kUpdatedPerBlock;
  switch (range.dtype) {
  case c10::ScalarType::Double:
    return updatePart<double>(range, start, scale, changes);
  case c10::ScalarType::BFloat16:
    return updatePart<c10::BFloat16>(range, start, static_cast<float>(scale), changes);
  case c10::ScalarType::Half:
    return updatePart<c10::Half>(range, start, static_cast<float>(scale), changes);
  default:
    return updatePart<float>(range, start, static_cast<float>(scale), changes);
  }
}

// The loss.

/// 16 bytes of logits.
template <typename Logit> struct Logits {
  static constexpr bool kIsNarrow = sizeof(Logit) == 2;
  static constexpr int kCount = kVectorBytes / sizeof(Logit);

  __device__ static Logits minusInfinities() {
    constexpr unsigned kWord = kIsNarrow ? 0xFF80FF80 : 0xFF800000;
    return {{kWord, kWord, kWord, kWord}};
  }

  __device__ float operator[](int i) const {
    const unsigned words[] = {bits.x, bits.y, bits.z, bits.w};
    if constexpr (kIsNarrow)
      return __uint_as_float(i % 2 == 0 ? words[i / 2] << 16 : words[i / 2] & 0xFFFF0000);
    else
      return __uint_as_float(words[i]);
  }

  template <typename Function> __device__ uint4 map(Function function) const {
    const auto word = [&](int n) {
      if constexpr (kIsNarrow)
        return roundPair(function((*this)[2 * n]), function((*this)[(2 * n) + 1]));
      else
        return __float_as_uint(function((*this)[n]));
    };
    return {word(0), word(1), word(2), word(3)};
  }

  uint4 bits;
};

/// e to the power of `x - maximum`. One fused multiply-add would be quicker, but overflows where logits are huge.
__device__ float expBelow(float x, float maximum) {
  constexpr float kLog2E = 1.4426950408889634F;
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"((x - maximum) * kLog2E));
  return power;
}

/// The first pass keeps a running maximum and sum of exponentials, as in Milakov and Gimelshein's online softmax.
/// The second turns the row into its gradient. Each thread has two loads in flight.
template <typename Logit> __device__ void crossEntropy(const LossRows &rows) {
  using Vector = Logits<Logit>;
  Logit *row = static_cast<Logit *>(rows.logits) + (blockIdx.x * rows.rowStride);
  const int thread = threadIdx.x;
  const int threads = blockDim.x;
  const Split split(rows.classes, elementsToBoundary(row, kVectorBytes), Vector::kCount);
  auto *vectors = reinterpret_cast<uint4 *>(row + split.head);
  const auto loadIfThere = [&](int n) { return n < split.packs ? Vector{vectors[n]} : Vector::minusInfinities(); };

  const int64_t label = rows.labels[blockIdx.x * rows.labelStride];
  const bool isIgnored = label == rows.ignoredLabel;
  const bool picks = thread == 0 && !isIgnored && label >= 0 && label < rows.classes;
  const float picked = picks ? static_cast<float>(row[label]) : 0;

  const float single = thread < split.singles ? static_cast<float>(row[split.single(thread)]) : -INFINITY;
  // A finite maximum keeps logits of minus infinity from becoming NaN.
  float ownMaximum = fmaxf(single, -FLT_MAX);
  float ownSum = expBelow(single, ownMaximum);
  int n = thread;
#pragma unroll 1
  for (; n < split.packs; n += 2 * threads) {
    const Vector a{vectors[n]};
    const Vector b = loadIfThere(n + threads);
    float next = ownMaximum;
#pragma unroll
    for (int i = 0; i < Vector::kCount; ++i)
      next = fmaxf(next, fmaxf(a[i], b[i]));
    ownSum *= expBelow(ownMaximum, next);
    ownMaximum = next;
#pragma unroll
    for (int i = 0; i < Vector::kCount; ++i)
      ownSum += expBelow(a[i], next) + expBelow(b[i], next);
  }
  const float maximum = reduceBlock(ownMaximum, -FLT_MAX, [](float a, float b) { return fmaxf(a, b); });
  const float sum = sumOverBlock(ownSum * expBelow(ownMaximum, maximum));
  if (thread == 0)
    rows.losses[blockIdx.x] = picks ? (maximum - picked) + logf(sum) : (isIgnored ? 0 : -INFINITY);
  if (!rows.wantsGradient)
    return;

  // An ignored row is multiplied by 0, so that NaN in it spreads as it does in PyTorch.
  const float share = __fdividef(isIgnored ? 0 : 1, sum);
  const auto probability = [&](float x) { return expBelow(x, maximum) * share; };
  if (thread < split.singles)
    row[split.single(thread)] = Logit(probability(single));
  // This pass runs backwards, since the end of the row is the likeliest part to be still in the cache.
#pragma unroll 1
  for (n -= 2 * threads; n >= 0; n -= 2 * threads) {
    const Vector a{vectors[n]};
    const Vector b = loadIfThere(n + threads);
    vectors[n] = a.map(probability);
    if (const uint4 gradients = b.map(probability); n + threads < split.packs)
      vectors[n + threads] = gradients;
  }
  __syncthreads();
  if (picks)
    row[label] = Logit(probability(picked) - 1);
}

} // namespace

/// `partials` gets each block's sum of squares. Without `changes`, that is all that it does.
extern "C" __global__ void __launch_bounds__(kBlockThreads, 4)
    fsdpc_update(const __grid_constant__ RangeTable table, GradientScale scale, bool changes, double *partials) {
  const double squares = sumOverBlock(scale.skips() ? 0 : updateBlock(table, scale.factor(), changes));
  if (threadIdx.x == 0)
    partials[blockIdx.x] = squares;
}

/// It runs as one block.
extern "C" __global__ void __launch_bounds__(kBlockThreads)
    fsdpc_sum(const double *values, int64_t count, double *sum) {
  double own = 0;
  for (int64_t i = threadIdx.x; i < count; i += kBlockThreads)
    own += values[i];
  const double all = sumOverBlock(own);
  if (threadIdx.x == 0)
    *sum = all;
}

extern "C" __global__ void __launch_bounds__(kBlockThreads)
    fsdpc_round(c10::BFloat16 *__restrict__ target, const float *__restrict__ source, int64_t count) {
  constexpr int kCount = kVectorBytes / sizeof(c10::BFloat16);
  const int64_t start = blockIdx.x * kRoundedPerBlock;
  const auto elements = static_cast<int>(min(int64_t{kRoundedPerBlock}, count - start));
  target += start;
  source += start;
  const int head = elementsToBoundary(target, kVectorBytes);
  const Split split(elements, elementsToBoundary(source + head, kVectorBytes) == 0 ? head : elements, kCount);
#pragma unroll 1
  for (int n = threadIdx.x; n < split.packs; n += kBlockThreads) {
    const float4 a = reinterpret_cast<const float4 *>(source + head)[2 * n];
    const float4 b = reinterpret_cast<const float4 *>(source + head)[(2 * n) + 1];
    reinterpret_cast<uint4 *>(target + head)[n] = {roundPair(a.x, a.y), roundPair(a.z, a.w), roundPair(b.x, b.y),
                                                   roundPair(b.z, b.w)};
  }
#pragma unroll 1
  for (int n = threadIdx.x; n < split.singles; n += kBlockThreads)
    target[split.single(n)] = c10::BFloat16(source[split.single(n)]);
}

extern "C" __global__ void __launch_bounds__(kMaxBlockThreads) fsdpc_loss_f32(const LossRows rows) {
  crossEntropy<float>(rows);
}

extern "C" __global__ void __launch_bounds__(kMaxBlockThreads) fsdpc_loss_bf16(const LossRows rows) {
  crossEntropy<c10::BFloat16>(rows);
}

} // namespace fsdpc::cuda
