// Our own kernels. This file has no host code: Kernels.cpp launches them by name, through the driver.

#include "runtime/cuda/UpdateBlocks.h"
#include "runtime/device/Stream.h"

namespace fsdpc::cuda {
namespace {

constexpr int kWarpThreads = 32;

/// Only thread 0 gets the sum.
__device__ double sumOverBlock(double value) {
  __shared__ double ofWarps[kBlockThreads / kWarpThreads];
  for (int distance = kWarpThreads / 2; distance > 0; distance /= 2)
    value += __shfl_xor_sync(~0U, value, distance);
  if (threadIdx.x % kWarpThreads == 0)
    ofWarps[threadIdx.x / kWarpThreads] = value;
  __syncthreads();
  if (threadIdx.x == 0)
    for (int warp = 1; warp < kBlockThreads / kWarpThreads; ++warp)
      value += ofWarps[warp];
  return value;
}

} // namespace

extern "C" __global__ void __launch_bounds__(kBlockThreads)
    fsdpc_update(const __grid_constant__ RangeTable table, GradientScale scale, bool changes, double *partials) {
  const double squares = sumOverBlock(runThread(table, blockIdx.x, threadIdx.x, scale, changes));
  if (threadIdx.x == 0)
    partials[blockIdx.x] = squares;
}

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
  const int64_t first = (int64_t{blockIdx.x} * kBlockThreads * kRoundedPerThread) + threadIdx.x;
#pragma unroll
  for (int number = 0; number < kRoundedPerThread; ++number)
    if (const int64_t i = first + (number * kBlockThreads); i < count)
      target[i] = c10::BFloat16(source[i]);
}

extern "C" __global__ void fsdpc_note(volatile uint64_t *slot, uint8_t activity) {
  *slot = Stream::noteAfter(*slot, activity);
}

} // namespace fsdpc::cuda
