// The library through which oneDNN is loaded, so that oneDNN finds these two functions before the C library's.
//
// Each matmul allocates aligned buffers of several MiB to pack its operands. glibc leaves such a block
// a little too small for the next request, and its heap grows by tens of MiB that no memory plan could count.
// Here each matmul gets the blocks of the one before.

#include <sys/mman.h>

#include <array>
#include <cerrno>
#include <cstdint>
#include <mutex>

// NOLINTBEGIN(bugprone-reserved-identifier,readability-identifier-naming): these are glibc's names.
extern "C" void *__libc_memalign(size_t alignment, size_t bytes);
extern "C" void __libc_free(void *block);
// NOLINTEND(bugprone-reserved-identifier,readability-identifier-naming)

namespace {

constexpr size_t kPageBytes = 4096;
constexpr size_t kLargeBytes = 64 << 10;

struct Block {
  void *start = nullptr;
  size_t bytes = 0;
  bool isTaken = false;
};

constinit std::mutex mutex;
/// Enough for a few on each thread.
constinit std::array<Block, 1024> blocks;

/// The first idle block, which grows if it must. Null if there is none.
void *take(size_t bytes) {
  const std::scoped_lock lock(mutex);
  for (Block &block : blocks) {
    if (block.isTaken)
      continue;
    if (block.bytes < bytes) {
      void *start = block.start != nullptr
                        ? ::mremap(block.start, block.bytes, bytes, MREMAP_MAYMOVE)
                        : ::mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
      if (start == MAP_FAILED)
        return nullptr;
      block = {start, bytes};
    }
    block.isTaken = true;
    return block.start;
  }
  return nullptr;
}

bool giveBack(const void *start) {
  const std::scoped_lock lock(mutex);
  for (Block &block : blocks) {
    if (block.start == start || block.start == nullptr) {
      block.isTaken = false;
      return block.start != nullptr;
    }
  }
  return false;
}

} // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
extern "C" int posix_memalign(void **result, size_t alignment, size_t bytes) noexcept {
  *result = bytes >= kLargeBytes && alignment <= kPageBytes ? take(bytes) : nullptr;
  if (*result == nullptr)
    *result = __libc_memalign(alignment, bytes);
  return *result != nullptr ? 0 : ENOMEM;
}

extern "C" void free(void *block) noexcept {
  if (reinterpret_cast<uintptr_t>(block) % kPageBytes != 0 || !giveBack(block))
    __libc_free(block);
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
