#pragma once

#include "runtime/device/Memory.h"
#include "runtime/device/cuda/CudaStream.h"

#include <cuda.h>

#include <vector>

namespace fsdpc::cuda {

struct MemoryCount {
  int64_t bytes = 0;
  int64_t peakBytes = 0;
};

/// GPU memory through the driver's virtual memory calls, with the properties that NCCL asks of what it registers.
class CudaMemory final : public Memory {
public:
  /// `stream` zeroes what is committed. With `isWhole`, that is everything, at once.
  CudaMemory(CudaStream &stream, MemoryCount &count, int64_t bytes, bool isWhole);
  CudaMemory(const CudaMemory &) = delete;
  CudaMemory &operator=(const CudaMemory &) = delete;
  ~CudaMemory() override;

  std::span<std::byte> bytes() const override;
  void commit(int64_t offset, int64_t size) override;
  void release(int64_t offset, int64_t size) override;
  bool isRegistrable() const override { return isWhole_; }

private:
  void map(size_t offset, size_t size);
  CUmemGenericAllocationHandle create(size_t size);
  void unmapAll() noexcept;

  CudaStream &stream_;
  MemoryCount &count_;
  size_t size_;
  bool isWhole_;
  CUmemAllocationProp properties_ = {};
  size_t granuleBytes_ = 0;
  CUdeviceptr start_ = 0;
  std::vector<bool> isMapped_;
  struct Mapping {
    size_t offset;
    size_t size;
    CUmemGenericAllocationHandle handle;
  };
  std::vector<Mapping> mappings_;
};

} // namespace fsdpc::cuda
