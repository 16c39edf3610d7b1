#include "test/cuda/Memory.h"

#include "runtime/support/Error.h"
#include "test/cuda/Devices.h"
#include "test/cuda/Rules.h"
#include "test/cuda/Streams.h"

#include <cuda.h>
#include <sys/mman.h>

#include <csignal>
#include <cstring>
#include <map>
#include <utility>

namespace fsdpc::standin {
namespace {

constexpr size_t kAddressSpaceBytes = size_t{64} << 30;
constexpr size_t kGranuleBytes = 2 << 20;

struct Block {
  size_t bytes = 0;
  cudaMemoryType type = cudaMemoryTypeDevice;
  bool isShareable = false;
  bool isAccessible = true;
  /// Each registration with NCCL has a copy.
  std::shared_ptr<void> token = std::make_shared<char>();
  /// For pinned memory: the copies that have been queued.
  VectorClock copies = {};
  /// Work on the streams writes such pages too, so what is still queued may change them before a later copy runs.
  bool isRegistered = false;
};

struct Allocation {
  size_t bytes;
  bool isShareable;
};

void explainSegfault(int signal, siginfo_t *info, void * /*context*/);

struct AddressSpace {
  AddressSpace() {
    void *pages = ::mmap(nullptr, kAddressSpaceBytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (pages == MAP_FAILED)
      throwSystemError("cannot reserve the stand-in's addresses");
    start = static_cast<std::byte *>(pages);
    next = start + (-reinterpret_cast<uintptr_t>(start) % kGranuleBytes);
    struct sigaction action = {};
    action.sa_sigaction = explainSegfault;
    action.sa_flags = SA_SIGINFO;
    ::sigaction(SIGSEGV, &action, &oldAction);
  }

  std::mutex mutex;
  const int key = ::pkey_alloc(0, PKEY_DISABLE_ACCESS);
  struct sigaction oldAction = {};
  std::byte *start;
  std::byte *next;
  size_t usedBytes = 0;
  /// From the highest address down.
  std::map<const std::byte *, Block, std::greater<>> blocks;
};

AddressSpace &space() {
  static auto *const kSpace = new AddressSpace();
  return *kSpace;
}

void explainSegfault(int signal, siginfo_t *info, void * /*context*/) {
  const auto *address = static_cast<const std::byte *>(info->si_addr);
  if (address >= space().start && address < space().start + kAddressSpaceBytes)
    isGpuThread() ? breakRule("stale-address", "a kernel uses memory that is not mapped")
                  : breakRule("host-access", "the host reads or writes GPU memory");
  ::sigaction(signal, &space().oldAction, nullptr);
}

std::byte *bytesAt(CUdeviceptr address) {
  return reinterpret_cast<std::byte *>(address); // NOLINT(performance-no-int-to-ptr)
}

size_t inGranules(size_t bytes) { return (bytes + kGranuleBytes - 1) / kGranuleBytes * kGranuleBytes; }

// These need the space's mutex.

/// A granule stays free after each range, to catch overruns.
std::byte *reserve(size_t bytes) {
  const size_t taken = inGranules(bytes) + kGranuleBytes;
  if (std::cmp_greater(taken, space().start + kAddressSpaceBytes - space().next))
    return nullptr;
  return std::exchange(space().next, space().next + taken);
}

bool take(size_t bytes) {
  const bool fits = space().usedBytes + bytes <= capacityBytes();
  space().usedBytes += fits ? bytes : 0;
  return fits;
}

/// New memory holds NaN.
void map(std::byte *start, const Block &block) {
  ::mprotect(start, block.bytes, PROT_READ | PROT_WRITE);
  std::memset(start, 0xFF, block.bytes);
  if (protectsGpuMemory() && block.type == cudaMemoryTypeDevice)
    ::pkey_mprotect(start, block.bytes, PROT_READ | PROT_WRITE, space().key);
  space().blocks[start] = block;
}

/// Returns the block's size, or 0 if no block starts there.
size_t unmap(void *start) {
  const auto entry = space().blocks.extract(static_cast<std::byte *>(start));
  if (!entry)
    return 0;
  require(entry.mapped().token.use_count() == 1, "destroy", "memory is freed while NCCL has it registered");
  std::ignore =
      ::mmap(start, entry.mapped().bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_FIXED, -1, 0);
  return entry.mapped().bytes;
}

std::pair<const std::byte *const, Block> *find(const void *address) {
  const auto *byte = static_cast<const std::byte *>(address);
  const auto found = space().blocks.lower_bound(byte);
  return found != space().blocks.end() && byte < found->first + found->second.bytes ? &*found : nullptr;
}

cudaMemoryType typeOf(const void *address) {
  const std::scoped_lock lock(space().mutex);
  const auto *found = find(address);
  return found != nullptr ? found->second.type : cudaMemoryTypeUnregistered;
}

cudaError_t allocate(void **start, size_t bytes, cudaMemoryType type) {
  if (const cudaError_t status = checkUnsafeCall(); status != cudaSuccess)
    return status;
  const std::scoped_lock lock(space().mutex);
  *start = type == cudaMemoryTypeHost || take(bytes) ? reserve(bytes) : nullptr;
  if (*start == nullptr)
    return report(cudaErrorMemoryAllocation);
  map(static_cast<std::byte *>(*start), {bytes, type});
  return cudaSuccess;
}

Work copyWork(void *target, const void *source, size_t bytes) {
  return {"a copy", [=] {
            touch(source, bytes, /*writes=*/false);
            touch(target, bytes, /*writes=*/true);
            std::memcpy(target, source, bytes);
            return true;
          }};
}

/// As in CUDA, a pageable source is staged at once, and a pageable target makes the call wait.
cudaError_t copyPageable(void *target, const void *source, size_t bytes, cudaStream_t stream) {
  require(captureStatusOf(stream) == cudaStreamCaptureStatusNone, "pinned-copy", "a graph holds a pageable address");
  if (typeOf(target) != cudaMemoryTypeUnregistered)
    return launch(stream, {"a copy", [target, staged = std::string(static_cast<const char *>(source), bytes)] {
                             touch(target, staged.size(), /*writes=*/true);
                             std::memcpy(target, staged.data(), staged.size());
                             return true;
                           }});
  launch(stream, {"a copy", [=] {
                    touch(source, bytes, /*writes=*/false);
                    std::memcpy(target, source, bytes);
                    return true;
                  }});
  return cudaStreamSynchronize(stream);
}

cudaError_t copyPinned(void *target, const void *source, size_t bytes, cudaStream_t stream) {
  Work work = copyWork(target, source, bytes);
  if (captureStatusOf(stream) != cudaStreamCaptureStatusNone)
    return launch(stream, std::move(work));
  const bool isUpload = typeOf(source) == cudaMemoryTypeHost;
  const auto isRegistered = [&] {
    const std::scoped_lock lock(space().mutex);
    return find(source)->second.isRegistered;
  };
  const auto followsWork = [] {
    const Lock lock = lockGpu();
    return !knownToHost().covers(allSubmitted());
  };
  if (isUpload && (!isRegistered() || !followsWork()))
    work.step = [copy = work.step, source, given = std::string(static_cast<const char *>(source), bytes)] {
      require(isReachable(source, given.size()) && std::memcmp(source, given.data(), given.size()) == 0, "pinned-copy",
              "pinned memory changes before the copy out of it has run");
      return copy();
    };
  launch(stream, std::move(work));
  const VectorClock after = clockOf(stream);
  const std::scoped_lock lock(space().mutex);
  find(isUpload ? source : target)->second.copies.merge(after);
  return cudaSuccess;
}

} // namespace

bool protectsGpuMemory() { return space().key >= 0; }

void gainAccessToGpuMemory() {
  if (protectsGpuMemory())
    ::pkey_set(space().key, 0);
}

bool isReachable(const void *start, size_t bytes) {
  const std::scoped_lock lock(space().mutex);
  const auto *next = static_cast<const std::byte *>(start);
  for (const std::byte *end = next + bytes; next < end;) {
    const auto *found = find(next);
    if (found == nullptr || !found->second.isAccessible)
      return false;
    next = found->first + found->second.bytes;
  }
  return true;
}

std::shared_ptr<void> holdShareable(const void *start, size_t bytes) {
  const std::scoped_lock lock(space().mutex);
  const auto *found = find(start);
  const bool isWhole = found != nullptr && found == find(static_cast<const std::byte *>(start) + bytes - 1);
  return isWhole && found->second.isShareable ? found->second.token : nullptr;
}

} // namespace fsdpc::standin

using namespace fsdpc::standin;

extern "C" {

cudaError_t cudaMalloc(void **start, size_t bytes) { return allocate(start, bytes, cudaMemoryTypeDevice); }

cudaError_t cudaHostAlloc(void **start, size_t bytes, unsigned /*flags*/) {
  return allocate(start, bytes, cudaMemoryTypeHost);
}

cudaError_t cudaFree(void *start) {
  if (const cudaError_t status = start != nullptr ? cudaDeviceSynchronize() : cudaSuccess; status != cudaSuccess)
    return status;
  const bool isOnGpu = typeOf(start) == cudaMemoryTypeDevice;
  const std::scoped_lock lock(space().mutex);
  const size_t bytes = unmap(start);
  space().usedBytes -= isOnGpu ? bytes : 0;
  return bytes > 0 || start == nullptr ? cudaSuccess : report(cudaErrorInvalidValue);
}

cudaError_t cudaFreeHost(void *start) { return cudaFree(start); }

cudaError_t cudaHostRegister(void *start, size_t bytes, unsigned /*flags*/) {
  if (const cudaError_t status = checkUnsafeCall(); status != cudaSuccess)
    return status;
  const std::scoped_lock lock(space().mutex);
  if (find(start) != nullptr)
    return report(cudaErrorHostMemoryAlreadyRegistered);
  space().blocks[static_cast<std::byte *>(start)] = {.bytes = bytes, .type = cudaMemoryTypeHost, .isRegistered = true};
  return cudaSuccess;
}

cudaError_t cudaHostUnregister(void *start) {
  useContext();
  const std::scoped_lock lock(space().mutex);
  const auto entry = space().blocks.extract(static_cast<std::byte *>(start));
  if (!entry)
    return report(cudaErrorHostMemoryNotRegistered);
  require(knownToHost().covers(entry.mapped().copies), "pinned-copy", "pages are unpinned before their copy is over");
  return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t *free, size_t *total) {
  useContext();
  const std::scoped_lock lock(space().mutex);
  *total = capacityBytes();
  *free = *total - space().usedBytes;
  return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes *attributes, const void *address) {
  *attributes = {};
  attributes->type = typeOf(address);
  attributes->device = gpuInUse();
  if (attributes->type != cudaMemoryTypeUnregistered)
    attributes->devicePointer = const_cast<void *>(address);
  return cudaSuccess;
}

CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute *attributes, void **answers, CUdeviceptr address) {
  if (count != 1 || *attributes != CU_POINTER_ATTRIBUTE_MEMORY_TYPE)
    return CUDA_ERROR_NOT_SUPPORTED;
  *static_cast<unsigned *>(*answers) = typeOf(bytesAt(address));
  return CUDA_SUCCESS;
}

cudaError_t cudaMemcpyAsync(void *target, const void *source, size_t bytes, cudaMemcpyKind kind, cudaStream_t stream) {
  useContext();
  if (bytes == 0)
    return cudaSuccess;
  const cudaMemoryType from = typeOf(source);
  const cudaMemoryType to = typeOf(target);
  const bool fromGpu = kind == cudaMemcpyDeviceToHost || kind == cudaMemcpyDeviceToDevice;
  const bool toGpu = kind == cudaMemcpyHostToDevice || kind == cudaMemcpyDeviceToDevice;
  if (kind != cudaMemcpyDefault && (fromGpu != (from == cudaMemoryTypeDevice) || toGpu != (to == cudaMemoryTypeDevice)))
    return report(cudaErrorInvalidValue);
  if (from != cudaMemoryTypeDevice && to != cudaMemoryTypeDevice)
    return report(cudaErrorNotSupported);
  if (from == to)
    return launch(stream, copyWork(target, source, bytes));
  const bool isPinned = from == cudaMemoryTypeHost || to == cudaMemoryTypeHost;
  return (isPinned ? copyPinned : copyPageable)(target, source, bytes, stream);
}

cudaError_t cudaMemsetAsync(void *start, int value, size_t bytes, cudaStream_t stream) {
  useContext();
  return launch(stream, {"a memset", [=] {
                           touch(start, bytes, /*writes=*/true);
                           std::memset(start, value, bytes);
                           return true;
                         }});
}

CUresult cuMemGetAllocationGranularity(size_t *bytes, const CUmemAllocationProp * /*properties*/,
                                       CUmemAllocationGranularity_flags /*kind*/) {
  *bytes = kGranuleBytes;
  return CUDA_SUCCESS;
}

CUresult cuMemAddressReserve(CUdeviceptr *start, size_t bytes, size_t /*alignment*/, CUdeviceptr /*hint*/,
                             unsigned long long /*flags*/) {
  useContext();
  if (bytes == 0 || bytes % kGranuleBytes != 0)
    return CUDA_ERROR_INVALID_VALUE;
  const std::scoped_lock lock(space().mutex);
  *start = reinterpret_cast<CUdeviceptr>(reserve(bytes));
  return *start != 0 ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

CUresult cuMemAddressFree(CUdeviceptr start, size_t bytes) {
  const std::scoped_lock lock(space().mutex);
  const auto highest = space().blocks.upper_bound(bytesAt(start + bytes));
  return highest != space().blocks.end() && highest->first >= bytesAt(start) ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle *handle, size_t bytes, const CUmemAllocationProp *properties,
                     unsigned long long /*flags*/) {
  useContext();
  if (bytes % kGranuleBytes != 0 || properties->location.id != gpuInUse())
    return CUDA_ERROR_INVALID_VALUE;
  if ((properties->requestedHandleTypes & CU_MEM_HANDLE_TYPE_FABRIC) != 0)
    return CUDA_ERROR_NOT_PERMITTED;
  const std::scoped_lock lock(space().mutex);
  if (!take(bytes))
    return CUDA_ERROR_OUT_OF_MEMORY;
  *handle = reinterpret_cast<uintptr_t>(new Allocation{bytes, properties->requestedHandleTypes != 0});
  return CUDA_SUCCESS;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  const std::unique_ptr<Allocation> allocation(reinterpret_cast<Allocation *>(bytesAt(handle)));
  const std::scoped_lock lock(space().mutex);
  space().usedBytes -= allocation->bytes;
  return CUDA_SUCCESS;
}

CUresult cuMemMap(CUdeviceptr start, size_t bytes, size_t offset, CUmemGenericAllocationHandle handle,
                  unsigned long long /*flags*/) {
  const auto &allocation = *reinterpret_cast<Allocation *>(bytesAt(handle));
  const std::scoped_lock lock(space().mutex);
  if (start % kGranuleBytes != 0 || offset != 0 || bytes != allocation.bytes || find(bytesAt(start)) != nullptr)
    return CUDA_ERROR_INVALID_VALUE;
  map(bytesAt(start), {.bytes = bytes, .isShareable = allocation.isShareable, .isAccessible = false});
  return CUDA_SUCCESS;
}

CUresult cuMemSetAccess(CUdeviceptr start, size_t bytes, const CUmemAccessDesc * /*access*/, size_t /*count*/) {
  const std::scoped_lock lock(space().mutex);
  for (const std::byte *next = bytesAt(start); next < bytesAt(start + bytes);) {
    auto *found = find(next);
    if (found == nullptr)
      return CUDA_ERROR_INVALID_VALUE;
    found->second.isAccessible = true;
    next += found->second.bytes;
  }
  return CUDA_SUCCESS;
}

CUresult cuMemUnmap(CUdeviceptr start, size_t bytes) {
  {
    const Lock lock = lockGpu();
    require(knownToHost().covers(allSubmitted()), "unmap", "memory is unmapped before the GPU is known to be idle");
  }
  const std::scoped_lock lock(space().mutex);
  return unmap(bytesAt(start)) == bytes ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

} // extern "C"
