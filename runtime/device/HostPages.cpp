#include "runtime/device/HostPages.h"

#include "runtime/support/Error.h"

#include <sys/mman.h>
#include <unistd.h>

namespace fsdpc {

HostPages::HostPages(Device &device, size_t bytes) {
  const auto pageBytes = static_cast<size_t>(::getpagesize());
  const size_t size = ((bytes / pageBytes) + 1) * pageBytes;
  void *start = ::mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED)
    throwSystemError("cannot allocate ", size >> 20, " MiB of host memory");
  bytes_ = {static_cast<std::byte *>(start), size};
  ::madvise(start, size, MADV_HUGEPAGE);
  // After a fork, such as a data loader's, every page would be copied on its next write.
  ::madvise(start, size, MADV_DONTFORK);
  try {
    pin_ = device.pin(bytes_);
  } catch (...) {
    ::munmap(start, size);
    throw;
  }
}

HostPages::~HostPages() {
  pin_.reset();
  ::munmap(bytes_.data(), bytes_.size());
}

void HostPages::offer() const {
  if (!pin_)
    ::madvise(bytes_.data(), bytes_.size(), MADV_FREE);
}

} // namespace fsdpc
