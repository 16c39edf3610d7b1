#pragma once

// Launches of our own kernels. Each returns the launch's status.

#include "runtime/cuda/UpdateBlocks.h"

#include <cuda_runtime_api.h>

namespace fsdpc::cuda {

/// `partials` gets each block's sum of squares.
cudaError_t launchUpdate(const RangeTable &table, GradientScale scale, bool changes, double *partials,
                         cudaStream_t stream);
/// In a fixed order.
cudaError_t launchSum(const double *values, int64_t count, double *sum, cudaStream_t stream);
cudaError_t launchRound(c10::BFloat16 *target, const float *source, int64_t count, cudaStream_t stream);
/// `slot` is host memory that the GPU can reach.
cudaError_t launchNote(uint64_t *slot, uint8_t activity, cudaStream_t stream);

/// Loads them all, which fails if they were not built for the current GPU. A kernel that is loaded
/// only at its first launch may have to wait for a running collective, which in turn waits for another rank.
cudaError_t loadKernels();

} // namespace fsdpc::cuda
