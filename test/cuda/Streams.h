#pragma once

// What the rest of the stand-in needs of streams and their captures. All of these take the lock.

#include "test/cuda/Scheduler.h"

#include <cuda_runtime_api.h>

namespace fsdpc::standin {

/// Queues work, or adds it to the stream's capture.
cudaError_t launch(cudaStream_t stream, Work work);
VectorClock clockOf(cudaStream_t stream);
cudaStreamCaptureStatus captureStatusOf(cudaStream_t stream);
/// While NCCL has yet to put a group's kernels on a stream, no other call may use the stream.
void setAwaitsGroup(cudaStream_t stream, bool awaits);
/// For a call that CUDA calls potentially unsafe: breaks the captures that forbid it, and then returns an error.
cudaError_t checkUnsafeCall();

} // namespace fsdpc::standin
