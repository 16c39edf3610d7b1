#include "runtime/device/AlignedMapping.h"

#include "runtime/support/Error.h"

#include <sys/mman.h>

#include <memory>

namespace fsdpc {

AlignedMapping::AlignedMapping(size_t size, int protection, int flags) {
  size_t space = size + kHugePageBytes;
  void *start = ::mmap(nullptr, space, protection, MAP_PRIVATE | MAP_ANONYMOUS | flags, -1, 0);
  if (start == MAP_FAILED)
    throwSystemError("cannot allocate ", size >> 20, " MiB of host memory");
  whole_ = {static_cast<std::byte *>(start), space};
  bytes_ = {static_cast<std::byte *>(std::align(kHugePageBytes, size, start, space)), size};
}

AlignedMapping::~AlignedMapping() { ::munmap(whole_.data(), whole_.size()); }

} // namespace fsdpc
