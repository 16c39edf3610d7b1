// Our own kernels. This file has no host code: Kernels.cpp launches them by name, through the driver.

#include "runtime/device/cuda/KernelBlocks.h"

#include <c10/util/BFloat16.h>
#include <cuda_bf16.h>

#include <cfloat>

namespace fsdpc::cuda {
namespace {

/// Gives each lane the combination of those whose numbers differ from its own by a multiple of `kStride`.
template <int kStride = 1, typename Value, typename Combine> __device__ Value reduceWarp(Value own, Combine combine) {
#pragma unroll
  for (int distance = kWarpThreads / 2; distance >= kStride; distance /= 2)
    own = combine(own, __shfl_xor_sync(~0U, own, distance));
  return own;
}

/// Gives every thread the combination of all threads' values, in an order that is the same at each launch.
/// Two calls in one kernel need different types of `Combine`, since each has its own shared memory.
template <typename Value, typename Combine> __device__ Value reduceBlock(Value value, Value neutral, Combine combine) {
  __shared__ Value ofWarps[kMaxBlockThreads / kWarpThreads];
  const unsigned lane = threadIdx.x % kWarpThreads;
  value = reduceWarp(value, combine);
  if (lane == 0)
    ofWarps[threadIdx.x / kWarpThreads] = value;
  __syncthreads();
  return reduceWarp(lane < blockDim.x / kWarpThreads ? ofWarps[lane] : neutral, combine);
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

// The gradient's norm.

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

/// An update kernel, as fsdpc/update_abi.h describes them, whose only tensor is the gradient.
template <typename Real>
__device__ void sumSquaresOfBlock(const fsdpc_update_table &table, const double *scale, const double *skip,
                                  double *partials) {
  const auto block = static_cast<int>(blockIdx.x);
  int range = 0;
#pragma unroll
  for (int step = FSDPC_UPDATE_TABLE_RANGES / 2; step > 0; step /= 2)
    range += table.first_blocks[range + step] <= block ? step : 0;
  const int64_t *words = table.words + (range * (FSDPC_UPDATE_WORD_TENSORS + 1));
  const int64_t start = (block - table.first_blocks[range]) * int64_t{FSDPC_UPDATE_BLOCK_ELEMENTS};
  const int64_t elements = min(int64_t{FSDPC_UPDATE_BLOCK_ELEMENTS}, words[FSDPC_UPDATE_WORD_ELEMENTS] - start);
  Real *gradients = reinterpret_cast<Real *>(words[FSDPC_UPDATE_WORD_TENSORS]) + start;
  const bool skips = skip != nullptr && *skip != 0;
  const double squares =
      sumOverBlock<double>(skips ? 0 : sumSquares(gradients, static_cast<int>(elements), static_cast<Real>(*scale)));
  if (threadIdx.x == 0)
    partials[block] = squares;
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

extern "C" __global__ void __launch_bounds__(kBlockThreads)
    fsdpc_squares_f32(const __grid_constant__ fsdpc_update_table table, const double *scale, const double *skip,
                      double *partials) {
  sumSquaresOfBlock<float>(table, scale, skip, partials);
}

extern "C" __global__ void __launch_bounds__(kBlockThreads)
    fsdpc_squares_f64(const __grid_constant__ fsdpc_update_table table, const double *scale, const double *skip,
                      double *partials) {
  sumSquaresOfBlock<double>(table, scale, skip, partials);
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

extern "C" __global__ void __launch_bounds__(kMaxBlockThreads)
    fsdpc_sum_columns(float *__restrict__ sums, const float *__restrict__ matrix, int rows, int columns) {
  constexpr int kWarps = kMaxBlockThreads / kWarpThreads;
  __shared__ float ofWarps[kWarps * kSummedColumns];
  const auto add = [](float a, float b) { return a + b; };
  const int thread = threadIdx.x;
  const int column = (blockIdx.x * kSummedColumns) + (thread % kSummedColumns);
  float sum = 0;
#pragma unroll 4
  for (int row = column < columns ? thread / kSummedColumns : rows; row < rows;
       row += kMaxBlockThreads / kSummedColumns)
    sum += matrix[(int64_t{row} * columns) + column];
  sum = reduceWarp<kSummedColumns>(sum, add);
  if (thread % kWarpThreads < kSummedColumns)
    ofWarps[(thread / kWarpThreads * kSummedColumns) + (thread % kSummedColumns)] = sum;
  __syncthreads();
  if (thread >= kWarpThreads)
    return;
  sum = 0;
#pragma unroll
  for (int n = 0; n < kWarps * kSummedColumns; n += kWarpThreads)
    sum += ofWarps[n + thread];
  sum = reduceWarp<kSummedColumns>(sum, add);
  if (thread < kSummedColumns && column < columns)
    sums[column] = sum;
}

extern "C" __global__ void __launch_bounds__(kMaxBlockThreads) fsdpc_loss_f32(const LossRows rows) {
  crossEntropy<float>(rows);
}

extern "C" __global__ void __launch_bounds__(kMaxBlockThreads) fsdpc_loss_bf16(const LossRows rows) {
  crossEntropy<c10::BFloat16>(rows);
}

} // namespace fsdpc::cuda
