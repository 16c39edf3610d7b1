// The entry to libfsdpc_cuda.so.

#include "runtime/comm/Agreement.h"
#include "runtime/comm/StagedCommunicator.h"
#include "runtime/cuda/Check.h"
#include "runtime/cuda/CudaDevice.h"
#include "runtime/cuda/GpuChoice.h"
#include "runtime/cuda/NcclCommunicator.h"

namespace fsdpc {
namespace {

std::vector<cuda::Gpu> listGpus() {
  int driver = 0;
  int count = 0;
  const cudaError_t status = cudaGetDeviceCount(&count);
  if (status != cudaSuccess && (cudaDriverGetVersion(&driver) != cudaSuccess || driver == 0))
    throw Error("no CUDA device: the NVIDIA driver is not installed");
  if (status == cudaErrorInsufficientDriver)
    throw Error("no CUDA device: the NVIDIA driver is for CUDA ", driver / 1000, ".", driver % 1000 / 10,
                ", but this PyTorch needs CUDA ", CUDART_VERSION / 1000);
  if (status != cudaSuccess && status != cudaErrorNoDevice)
    throw Error("no CUDA device: ", cudaGetErrorString(status));
  std::vector<cuda::Gpu> gpus;
  for (int index = 0; status == cudaSuccess && index < count; ++index) {
    cudaDeviceProp properties = {};
    cuda::check(cudaGetDeviceProperties(&properties, index), "describe a GPU");
    gpus.push_back({properties.name,
                    {properties.uuid.bytes, sizeof(properties.uuid.bytes)},
                    (10 * properties.major) + properties.minor});
  }
  return gpus;
}

const cuda::NcclApi kNccl = {ncclGetUniqueId,    ncclCommInitRankConfig, ncclCommSplit,    ncclCommGetAsyncError,
                             ncclCommAbort,      ncclCommFinalize,       ncclCommDestroy,  ncclCommRegister,
                             ncclCommDeregister, ncclGroupStart,         ncclGroupEnd,     ncclAllGather,
                             ncclReduceScatter,  ncclAllReduce,          ncclBroadcast,    ncclSend,
                             ncclRecv,           ncclGetErrorString,     ncclGetLastError, cudaSetDevice};

} // namespace

void fsdpc_open_cuda(const Meeting &meeting, const DeviceRequest &request, Backend &backend) {
  const int index = cuda::chooseGpu(meeting, request, listGpus);
  runTogether(*meeting.communicator, "starting the GPU", [&] { backend.device = cuda::makeCudaDevice(index); });
  backend.device->serve([&] {
    backend.communicator = request.sharesGpus ? stageThrough(meeting.communicator, *backend.device)
                                              : cuda::joinNccl(meeting, *backend.device, kNccl);
  });
}

} // namespace fsdpc
