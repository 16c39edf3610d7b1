#include "runtime/device/cuda/CudaMemory.h"

#include "runtime/device/cuda/Driver.h"

#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAGuard.h>

namespace fsdpc::cuda {
namespace {

CUmemAllocationProp propertiesFor(int index) {
  CUdevice device = 0;
  checkDriver(DRIVER(cuDeviceGet)(&device, index), "find the GPU");
  const auto has = [&](CUdevice_attribute attribute) {
    int value = 0;
    return DRIVER(cuDeviceGetAttribute)(&value, attribute, device) == CUDA_SUCCESS && value != 0;
  };
  if (!has(CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED))
    throw Error("this GPU's driver has no virtual memory management");
  CUmemAllocationProp properties = {};
  properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
  properties.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
  properties.location.id = index;
  properties.requestedHandleTypes = static_cast<CUmemAllocationHandleType>(
      (has(CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED) ? CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
                                                                            : 0) |
      (has(CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_FABRIC_SUPPORTED) ? CU_MEM_HANDLE_TYPE_FABRIC : 0));
  properties.allocFlags.gpuDirectRDMACapable = has(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED) ? 1 : 0;
  return properties;
}

} // namespace

CudaMemory::CudaMemory(CudaStream &stream, MemoryCount &count, int64_t bytes, bool isWhole)
    : stream_(stream), count_(count), size_(std::max<int64_t>(bytes, 1)), isWhole_(isWhole) {
  const c10::cuda::CUDAGuard current(stream.torchStream().device());
  properties_ = propertiesFor(stream.torchStream().device_index());
  checkDriver(DRIVER(cuMemGetAllocationGranularity)(&granuleBytes_, &properties_, CU_MEM_ALLOC_GRANULARITY_RECOMMENDED),
              "find its page size");
  isMapped_.resize((size_ + granuleBytes_ - 1) / granuleBytes_);
  checkDriver(DRIVER(cuMemAddressReserve)(&start_, isMapped_.size() * granuleBytes_, granuleBytes_, 0, 0),
              "reserve addresses");
  try {
    if (isWhole)
      commit(0, static_cast<int64_t>(size_));
  } catch (...) {
    unmapAll();
    throw;
  }
}

CudaMemory::~CudaMemory() { unmapAll(); }

std::span<std::byte> CudaMemory::bytes() const {
  return {reinterpret_cast<std::byte *>(start_), size_}; // NOLINT(performance-no-int-to-ptr)
}

void CudaMemory::unmapAll() noexcept {
  try {
    const c10::cuda::CUDAGuard current(stream_.torchStream().device());
    // Unmapping is documented as synchronous only "for most use cases", and the caller may have work on views of this.
    check(cudaDeviceSynchronize(), "finish its work");
    for (const auto &[offset, size, handle] : mappings_) {
      DRIVER(cuMemUnmap)(start_ + offset, size);
      DRIVER(cuMemRelease)(handle);
      count_.bytes -= static_cast<int64_t>(size);
    }
    DRIVER(cuMemAddressFree)(start_, isMapped_.size() * granuleBytes_);
  } catch (const std::exception &) { // NOLINT(bugprone-empty-catch): the context is lost, and its memory with it.
  }
}

void CudaMemory::commit(int64_t offset, int64_t size) {
  if (size == 0)
    return;
  const c10::cuda::CUDAGuard current(stream_.torchStream().device());
  const auto end = isMapped_.begin() + static_cast<int64_t>((offset + size + granuleBytes_ - 1) / granuleBytes_);
  for (auto first = std::find(isMapped_.begin() + static_cast<int64_t>(offset / granuleBytes_), end, false);
       first != end; first = std::find(first, end, false)) {
    // The first and the last granule may hold a neighbour's bytes too. In mappings of their own, they do not keep the
    // others from being released.
    const bool isEdge = first + 1 == end || std::cmp_less((first - isMapped_.begin()) * granuleBytes_, offset);
    const auto last = isWhole_ ? end : std::find(first, isEdge ? first + 1 : end - 1, true);
    map((first - isMapped_.begin()) * granuleBytes_, (last - first) * granuleBytes_);
    std::fill(first, last, true);
  }
}

void CudaMemory::release(int64_t offset, int64_t size) {
  const c10::cuda::CUDAGuard current(stream_.torchStream().device());
  check(cudaDeviceSynchronize(), "finish its work");
  std::erase_if(mappings_, [&](const Mapping &mapping) {
    if (std::cmp_less(mapping.offset, offset) || std::cmp_greater(mapping.offset + mapping.size, offset + size))
      return false;
    checkDriver(DRIVER(cuMemUnmap)(start_ + mapping.offset, mapping.size), "unmap memory");
    checkDriver(DRIVER(cuMemRelease)(mapping.handle), "free memory");
    count_.bytes -= static_cast<int64_t>(mapping.size);
    std::fill_n(isMapped_.begin() + static_cast<int64_t>(mapping.offset / granuleBytes_), mapping.size / granuleBytes_,
                false);
    return true;
  });
}

void CudaMemory::map(size_t offset, size_t size) {
  const CUmemGenericAllocationHandle handle = create(size);
  if (const CUresult status = DRIVER(cuMemMap)(start_ + offset, size, 0, handle, 0); status != CUDA_SUCCESS) {
    DRIVER(cuMemRelease)(handle);
    checkDriver(status, "map memory");
  }
  mappings_.push_back({offset, size, handle});
  count_.bytes += static_cast<int64_t>(size);
  count_.peakBytes = std::max(count_.peakBytes, count_.bytes);
  const CUmemAccessDesc access = {properties_.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  checkDriver(DRIVER(cuMemSetAccess)(start_ + offset, size, &access, 1), "map memory");
  check(cudaMemsetAsync(bytes().data() + offset, 0, size, stream_.torchStream()), "zero memory");
}

CUmemGenericAllocationHandle CudaMemory::create(size_t size) {
  CUmemGenericAllocationHandle handle = 0;
  const auto attempt = [&] { return DRIVER(cuMemCreate)(&handle, size, &properties_, 0); };
  CUresult status = attempt();
  // A GPU may support fabric handles on a host that is not set up for them.
  if (status != CUDA_SUCCESS && status != CUDA_ERROR_OUT_OF_MEMORY) {
    properties_.requestedHandleTypes =
        static_cast<CUmemAllocationHandleType>(properties_.requestedHandleTypes & ~CU_MEM_HANDLE_TYPE_FABRIC);
    status = attempt();
  }
  if (status == CUDA_ERROR_OUT_OF_MEMORY) {
    c10::cuda::CUDACachingAllocator::emptyCache();
    status = attempt();
  }
  if (size_t free = 0, total = 0; status == CUDA_ERROR_OUT_OF_MEMORY && cudaMemGetInfo(&free, &total) == cudaSuccess)
    throw Error("the plan needs another ", size >> 20, " MiB, but GPU ", properties_.location.id, " has ", free >> 20,
                " of its ", total >> 20, " MiB free");
  checkDriver(status, "allocate memory");
  return handle;
}

} // namespace fsdpc::cuda
