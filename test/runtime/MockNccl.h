#pragma once

#include "runtime/cuda/NcclSession.h"

namespace fsdpc {

/// Stands in for NCCL on the CPU device's streams, and passes messages as files. A call that breaks
/// one of the rules in docs/gpu.md ends the process.
const cuda::NcclApi &mockNccl();

/// Has the next group hang, and its communicator report an error, as a broken network would.
void breakMockNetwork();

/// Host memory that says that NCCL can register it.
std::unique_ptr<Memory> allocateRegistrable(int64_t bytes);

} // namespace fsdpc
