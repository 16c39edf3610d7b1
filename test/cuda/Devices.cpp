#include "test/cuda/Devices.h"

#include "runtime/support/Error.h"
#include "test/cuda/Rules.h"

#include <cuda.h>
#include <dlfcn.h>
#include <unistd.h>

#include <atomic>
#include <cstring>
#include <iostream>
#include <utility>

namespace fsdpc::standin {
namespace {

constexpr int kMajor = 9;
constexpr int kMultiprocessors = 132;
constexpr const char *kName = "CUDA stand-in";

std::atomic<pid_t> starter = 0;
std::atomic<int> contextGpu = -1;
std::atomic<cudaError_t> stickyError = cudaSuccess;
thread_local int currentGpu = 0;
thread_local cudaError_t lastError = cudaSuccess;

int numberIn(const char *variable, int fallback) {
  const char *text = std::getenv(variable);
  return text != nullptr ? std::stoi(text) : fallback;
}

/// It is read once, since a stream's thread asks for it while the main thread may be setting NCCL's variables.
int gpuCount() {
  static const int kCount = numberIn("FSDPC_STANDIN_GPUS", 8);
  return kCount;
}

void startDriver() {
  pid_t first = 0;
  require(starter.compare_exchange_strong(first, ::getpid()) || first == ::getpid(), "fork",
          "a process calls CUDA, which its parent had used before the fork");
}

int attributeOf(CUdevice_attribute attribute) {
  switch (attribute) {
  case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR:
    return kMajor;
  case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT:
    return kMultiprocessors;
  case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR:
    return 2048;
  case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN:
    return 227 << 10;
  case CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_FABRIC_SUPPORTED:
    return isPlanted("no-fabric") ? 1 : 0;
  case CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED:
  case CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED:
    return 1;
  default:
    return 0;
  }
}

} // namespace

void useContext() {
  startDriver();
  if (int first = -1; !contextGpu.compare_exchange_strong(first, currentGpu) && first != currentGpu)
    breakRule("thread-device", concat("a thread starts a context on GPU ", currentGpu, ", beside that on GPU ", first));
}

bool hasStarted() { return starter == ::getpid(); }
int gpuInUse() { return contextGpu; }
size_t capacityBytes() { return static_cast<size_t>(numberIn("FSDPC_STANDIN_MIB", 4096)) << 20; }

cudaError_t report(cudaError_t status) {
  if (status != cudaSuccess && status != cudaErrorNotReady)
    lastError = status;
  return status;
}

void failContext(std::string_view reason) {
  if (stickyError.exchange(cudaErrorAssert) == cudaSuccess)
    std::cerr << concat("a kernel failed: ", reason, "\n");
}

cudaError_t contextStatus() { return report(stickyError); }

} // namespace fsdpc::standin

using namespace fsdpc::standin;

// The names of errors come from the real runtime, which needs no driver for them.
extern "C" {

cudaError_t cudaGetLastError() { return std::exchange(lastError, cudaSuccess); }
cudaError_t cudaPeekAtLastError() { return lastError; }

cudaError_t cudaDriverGetVersion(int *version) {
  *version = isPlanted("no-driver") ? 0 : isPlanted("old-driver") ? 11080 : CUDART_VERSION;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int *count) {
  startDriver();
  if (isPlanted("no-driver") || isPlanted("old-driver"))
    return report(cudaErrorInsufficientDriver);
  *count = gpuCount();
  return report(*count > 0 ? cudaSuccess : cudaErrorNoDevice);
}

cudaError_t cudaGetDevice(int *device) {
  startDriver();
  *device = currentGpu;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  if (device < 0 || device >= gpuCount())
    return report(cudaErrorInvalidDevice);
  if (!isPlanted("skip:cudaSetDevice"))
    currentGpu = device;
  useContext();
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp *properties, int /*device*/) {
  startDriver();
  *properties = {};
  std::strncpy(properties->name, kName, sizeof(properties->name) - 1);
  properties->major = kMajor;
  properties->totalGlobalMem = capacityBytes();
  properties->multiProcessorCount = kMultiprocessors;
  properties->maxThreadsPerMultiProcessor = attributeOf(CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR);
  properties->maxThreadsPerBlock = 1024;
  properties->warpSize = 32;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int *value, cudaDeviceAttr attribute, int /*device*/) {
  startDriver();
  *value = attributeOf(static_cast<CUdevice_attribute>(attribute));
  return cudaSuccess;
}

cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
  useContext();
  *least = 0;
  *greatest = -5;
  return cudaSuccess;
}

// cuda.h gives some functions the suffix of their current version.
cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned /*version*/,
                                             unsigned long long /*flags*/, cudaDriverEntryPointQueryResult *result) {
  startDriver();
  static void *const kDriver = ::dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
  *function = ::dlsym(kDriver, fsdpc::concat(name, "_v2").c_str());
  if (*function == nullptr)
    *function = ::dlsym(kDriver, name);
  if (result != nullptr)
    *result = *function != nullptr ? cudaDriverEntryPointSuccess : cudaDriverEntryPointSymbolNotFound;
  return cudaSuccess;
}

CUresult cuGetErrorString(CUresult status, const char **meaning) {
  *meaning = cudaGetErrorString(static_cast<cudaError_t>(status));
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *device, int index) {
  *device = index;
  return index < gpuCount() ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice /*device*/) {
  *value = attributeOf(attribute);
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetName(char *name, int length, CUdevice /*device*/) {
  std::strncpy(name, kName, length);
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetUuid(CUuuid *uuid, CUdevice device) {
  *uuid = {{static_cast<char>(device)}};
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *isActive) {
  *flags = 0;
  *isActive = device == contextGpu ? 1 : 0;
  return CUDA_SUCCESS;
}

} // extern "C"
