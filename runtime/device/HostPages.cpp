#include "runtime/device/HostPages.h"

#include "runtime/support/Error.h"

#include <sys/mman.h>
#include <unistd.h>

namespace fsdpc {

HostPages::HostPages(Device &device, size_t bytes) {
  const auto pageBytes = static_cast<size_t>(::getpagesize());
  const size_t size = ((bytes / pageBytes) + 1) * pageBytes;
  // With an aligned start, the pages that a copy makes resident are the same in every run.
  size_t space = size + kHugePageBytes;
  void *start = ::mmap(nullptr, space, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED)
    throwSystemError("cannot allocate ", size >> 20, " MiB of host memory");
  mapping_ = {static_cast<std::byte *>(start), space};
  std::align(kHugePageBytes, size, start, space);
  bytes_ = {static_cast<std::byte *>(start), size};
  ::madvise(start, size, MADV_HUGEPAGE);
  // After a fork, such as a data loader's, every page would be copied on its next write.
  ::madvise(start, size, MADV_DONTFORK);
  try {
    pin_ = device.pin(bytes_);
  } catch (...) {
    ::munmap(mapping_.data(), mapping_.size());
    throw;
  }
}

HostPages::~HostPages() {
  pin_.reset();
  ::munmap(mapping_.data(), mapping_.size());
}

void HostPages::offer() const {
  if (!pin_)
    ::madvise(bytes_.data(), bytes_.size(), MADV_FREE);
}

} // namespace fsdpc
