// Preloaded into a training executable, this has the stress device communicate as a GPU would: through
// the mock of NCCL or, with --share-gpus, through copies in host memory.

#include "runtime/comm/StagedCommunicator.h"
#include "runtime/cpu/StressDevice.h"
#include "runtime/cuda/NcclCommunicator.h"
#include "runtime/exec/Backend.h"
#include "test/runtime/MockNccl.h"

namespace fsdpc {

// What the CUDA device allocates whole can be registered.
std::unique_ptr<Memory> Device::allocate(int64_t bytes) { return allocateRegistrable(bytes); }

Backend openBackend(const Meeting &meeting, const DeviceRequest &request) {
  Backend backend{makeStressDevice(), nullptr, request.replays};
  backend.communicator = request.sharesGpus ? stageThrough(meeting.communicator, *backend.device)
                                            : cuda::joinNccl(meeting, *backend.device, mockNccl());
  return backend;
}

} // namespace fsdpc
