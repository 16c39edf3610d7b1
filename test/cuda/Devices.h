#pragma once

// The stand-in's GPUs, their contexts, and each thread's last error.

#include <cuda_runtime_api.h>

#include <string_view>

namespace fsdpc::standin {

/// Every call that needs a context begins with this.
void useContext();
/// Whether this very process, and not its parent, has made a CUDA call.
bool hasStarted();
/// The GPU on which the process has its context, or -1.
int gpuInUse();
size_t capacityBytes();

/// Makes an error the thread's last, and returns it.
cudaError_t report(cudaError_t status);
/// Has all later calls that wait for the GPU fail, as after a kernel's assertion.
void failContext(std::string_view reason);
cudaError_t contextStatus();

} // namespace fsdpc::standin
