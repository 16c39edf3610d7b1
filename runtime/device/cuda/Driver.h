#pragma once

// Calls into the NVIDIA driver. Linking to it would keep this library from loading where there is none.

#include "runtime/device/cuda/Check.h"

#include <cuda.h>

/// A function of the driver as CUDA 12.0 defines it, looked up once for each place that names it. Its signature comes
/// from the toolkit's header, so it must be a function that later toolkits have not changed.
#define DRIVER(name)                                                                                                   \
  ([] {                                                                                                                \
    static const auto kFunction = reinterpret_cast<decltype(&(name))>(::fsdpc::cuda::findInDriver(#name));             \
    return kFunction;                                                                                                  \
  }())

namespace fsdpc::cuda {

inline void *findInDriver(const char *name) {
  constexpr unsigned kInterfaceVersion = 12000;
  void *function = nullptr;
  check(cudaGetDriverEntryPointByVersion(name, &function, kInterfaceVersion, cudaEnableDefault, nullptr),
        "reach the driver");
  if (function == nullptr)
    throw Error("the NVIDIA driver has no ", name);
  return function;
}

/// `action` completes "cannot ...".
inline void checkDriver(CUresult status, const char *action) {
  if (status == CUDA_SUCCESS)
    return;
  const char *meaning = nullptr;
  DRIVER(cuGetErrorString)(status, &meaning);
  throw Error("CUDA cannot ", action, ": ", meaning != nullptr ? meaning : "an unknown error");
}

} // namespace fsdpc::cuda
