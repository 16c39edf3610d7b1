#include "runtime/cuda/Kernels.h"

#include "runtime/device/Stream.h"

#include <cub/block/block_reduce.cuh>

#include <algorithm>

namespace fsdpc::cuda {
namespace {

/// Only thread 0 gets the sum.
__device__ double sumOverBlock(double value) {
  using Reduce = cub::BlockReduce<double, kBlockThreads>;
  __shared__ Reduce::TempStorage storage;
  return Reduce(storage).Sum(value);
}

__global__ void __launch_bounds__(kBlockThreads)
    updateRanges(const __grid_constant__ RangeTable table, GradientScale scale, bool changes, double *partials) {
  const double squares = sumOverBlock(runThread(table, blockIdx.x, threadIdx.x, scale, changes));
  if (threadIdx.x == 0)
    partials[blockIdx.x] = squares;
}

__global__ void __launch_bounds__(kBlockThreads) sumValues(const double *values, int64_t count, double *sum) {
  double own = 0;
  for (int64_t i = threadIdx.x; i < count; i += kBlockThreads)
    own += values[i];
  const double all = sumOverBlock(own);
  if (threadIdx.x == 0)
    *sum = all;
}

constexpr int kRoundedPerThread = 8;

__global__ void __launch_bounds__(kBlockThreads)
    roundValues(c10::BFloat16 *__restrict__ target, const float *__restrict__ source, int64_t count) {
  const int64_t first = (int64_t{blockIdx.x} * kBlockThreads * kRoundedPerThread) + threadIdx.x;
#pragma unroll
  for (int number = 0; number < kRoundedPerThread; ++number)
    if (const int64_t i = first + (number * kBlockThreads); i < count)
      target[i] = c10::BFloat16(source[i]);
}

__global__ void writeNote(volatile uint64_t *slot, uint8_t activity) { *slot = Stream::noteAfter(*slot, activity); }

} // namespace

cudaError_t launchUpdate(const RangeTable &table, GradientScale scale, bool changes, double *partials,
                         cudaStream_t stream) {
  updateRanges<<<table.blocks(), kBlockThreads, 0, stream>>>(table, scale, changes, partials);
  return cudaGetLastError();
}

cudaError_t launchSum(const double *values, int64_t count, double *sum, cudaStream_t stream) {
  sumValues<<<1, kBlockThreads, 0, stream>>>(values, count, sum);
  return cudaGetLastError();
}

cudaError_t launchRound(c10::BFloat16 *target, const float *source, int64_t count, cudaStream_t stream) {
  constexpr int64_t kPerBlock = kBlockThreads * kRoundedPerThread;
  const auto blocks = static_cast<unsigned>(std::max<int64_t>((count + kPerBlock - 1) / kPerBlock, 1));
  roundValues<<<blocks, kBlockThreads, 0, stream>>>(target, source, count);
  return cudaGetLastError();
}

cudaError_t launchNote(uint64_t *slot, uint8_t activity, cudaStream_t stream) {
  writeNote<<<1, 1, 0, stream>>>(slot, activity);
  return cudaGetLastError();
}

cudaError_t loadKernels() {
  cudaFuncAttributes attributes;
  for (const void *kernel : {reinterpret_cast<const void *>(updateRanges), reinterpret_cast<const void *>(sumValues),
                             reinterpret_cast<const void *>(roundValues), reinterpret_cast<const void *>(writeNote)})
    if (const cudaError_t status = cudaFuncGetAttributes(&attributes, kernel); status != cudaSuccess)
      return status;
  return cudaSuccess;
}

} // namespace fsdpc::cuda
