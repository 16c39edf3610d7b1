#include "runtime/device/HostPages.h"

#include <sys/mman.h>
#include <unistd.h>

namespace fsdpc {

HostPages::HostPages(Device &device, size_t size)
    : mapping_(((size / ::getpagesize()) + 1) * ::getpagesize(), PROT_READ | PROT_WRITE) {
  ::madvise(bytes().data(), bytes().size(), MADV_HUGEPAGE);
  // After a fork, such as a data loader's, every page would be copied on its next write.
  ::madvise(bytes().data(), bytes().size(), MADV_DONTFORK);
  pin_ = device.pin(bytes());
}

void HostPages::offer() const {
  if (!pin_)
    ::madvise(bytes().data(), bytes().size(), MADV_FREE);
}

} // namespace fsdpc
