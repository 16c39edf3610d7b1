// The entry to libfsdpc_cuda.so.

#include "runtime/comm/Agreement.h"
#include "runtime/comm/StagedCommunicator.h"
#include "runtime/comm/cuda/GpuChoice.h"
#include "runtime/comm/cuda/NcclCommunicator.h"
#include "runtime/device/cuda/CudaDevice.h"
#include "runtime/support/Error.h"

namespace fsdpc {
namespace {

std::vector<cuda::Gpu> listGpus() {
  int driver = 0;
  int runtime = 0;
  int count = 0;
  const cudaError_t status = cudaGetDeviceCount(&count);
  if (status != cudaSuccess && (cudaDriverGetVersion(&driver) != cudaSuccess || driver == 0))
    throw Error("no CUDA device: the NVIDIA driver is not installed");
  if (status == cudaErrorInsufficientDriver && cudaRuntimeGetVersion(&runtime) == cudaSuccess)
    throw Error("no CUDA device: the NVIDIA driver is for CUDA ", driver / 1000, ".", driver % 1000 / 10,
                ", but this PyTorch needs CUDA ", runtime / 1000);
  if (status != cudaSuccess && status != cudaErrorNoDevice)
    throw Error("no CUDA device: ", cudaGetErrorString(status));
  std::vector<cuda::Gpu> gpus;
  for (int index = 0; status == cudaSuccess && index < count; ++index)
    gpus.push_back(cuda::describeGpu(index));
  return gpus;
}

/// NCCL refuses two ranks on one GPU unless they are on different hosts. It reads these once, at its first call.
void poseAsOwnHost(const Rendezvous &rendezvous) {
  ::setenv("NCCL_HOSTID", concat("fsdpc-rank-", rendezvous.communicator->rank()).c_str(), /*replace=*/1);
  // Multi-node NVLink would join the supposed hosts through the one GPU's memory.
  ::setenv("NCCL_MNNVL_ENABLE", "0", /*replace=*/0);
  if (rendezvous.ranksOnHost != rendezvous.communicator->size())
    return;
  ::setenv("NCCL_NET", "Socket", /*replace=*/0);
  ::setenv("NCCL_SOCKET_IFNAME", "lo", /*replace=*/0);
}

} // namespace

void fsdpc_open_cuda(const Rendezvous &rendezvous, const DeviceRequest &request, Backend &backend) {
  const cuda::ChosenGpu gpu = cuda::chooseGpu(rendezvous, request, listGpus);
  const bool isStaged = request.sharesGpus && cuda::isSwitchedOn("FSDPC_STAGE_COLLECTIVES");
  agree(*rendezvous.communicator, {.call = "starting the GPU",
                                   .error = errorOf([&] { backend.device = cuda::makeCudaDevice(gpu.index); }),
                                   .facts = {{"FSDPC_STAGE_COLLECTIVES", isStaged ? "1" : "0"}}});
  if (gpu.isAnyShared && !isStaged)
    poseAsOwnHost(rendezvous);
  backend.device->serve([&] {
    backend.communicator =
        isStaged ? stageThrough(rendezvous.communicator, *backend.device) : cuda::joinNccl(rendezvous, *backend.device);
  });
}

} // namespace fsdpc
