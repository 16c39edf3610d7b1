#pragma once

#include "runtime/support/Error.h"

#include <cuda_runtime_api.h>

namespace fsdpc::cuda {

/// `action` completes "cannot ...".
inline void check(cudaError_t status, const char *action) {
  if (status == cudaSuccess)
    return;
  // Or ATen would report it again, after its next launch.
  std::ignore = cudaGetLastError();
  throw Error("CUDA cannot ", action, ": ", cudaGetErrorString(status));
}

} // namespace fsdpc::cuda
