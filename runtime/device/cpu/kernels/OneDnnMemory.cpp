// The library through which oneDNN is loaded, so that oneDNN finds these two functions before the C library's.
//
// Each matmul allocates aligned buffers of several MiB to pack its operands. glibc leaves such a block
// a little too small for the next request, and its heap grows by tens of MiB that no memory plan could count.
// Here each matmul gets the blocks of the one before.
//
// Some of oneDNN's kernels point the stack pointer at the start of a page-aligned buffer. A signal that arrives then
// has its frame written below the buffer, so each block has spare pages there.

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
/// For a signal's frame, which is 11 KiB with AMX, and for its handler.
constexpr size_t kSpareBytes = 128 << 10;

struct Block {
  /// The first byte above the spare pages.
  char *start = nullptr;
  size_t bytes = 0;
  bool isTaken = false;
};

constinit std::mutex mutex;
/// Enough for a few on each thread.
constinit std::array<Block, 4096> blocks;

/// The first idle block, which grows if it must. Null if there is none.
void *take(size_t bytes) {
  const std::scoped_lock lock(mutex);
  for (Block &block : blocks) {
    if (block.isTaken)
      continue;
    if (block.bytes < bytes) {
      const size_t mapped = kSpareBytes + bytes;
      void *mapping = block.start != nullptr
                          ? ::mremap(block.start - kSpareBytes, kSpareBytes + block.bytes, mapped, MREMAP_MAYMOVE)
                          : ::mmap(nullptr, mapped, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
      if (mapping == MAP_FAILED)
        return nullptr;
      block = {static_cast<char *>(mapping) + kSpareBytes, bytes};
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
  const bool needsBlock = alignment == kPageBytes || (alignment < kPageBytes && bytes >= kLargeBytes);
  *result = needsBlock && bytes > 0 ? take(bytes) : __libc_memalign(alignment, bytes);
  return *result != nullptr ? 0 : ENOMEM;
}

extern "C" void free(void *block) noexcept {
  if (reinterpret_cast<uintptr_t>(block) % kPageBytes != 0 || !giveBack(block))
    __libc_free(block);
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
