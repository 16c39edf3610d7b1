#include "runtime/device/cpu/Pool.h"

#include "runtime/support/Error.h"

#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/alloc_cpu.h>

#include <sys/mman.h>

#include <bit>
#include <map>
#include <mutex>
#include <unordered_map>
#include <vector>

namespace fsdpc {

struct Pool::Shelves {
  /// From this size on a block is mapped by itself, so that the system gets it back.
  static constexpr size_t kLargeBytes = 64 << 10;

  Shelves() = default;
  Shelves(const Shelves &) = delete;
  Shelves &operator=(const Shelves &) = delete;
  ~Shelves() { shrinkTo(0); }

  /// As far as idle blocks allow, the largest first.
  void shrinkTo(int64_t most) {
    for (auto &[bytes, blocks] : free) {
      for (; !blocks.empty() && heldBytes > most; blocks.pop_back()) {
        if (bytes >= kLargeBytes)
          ::munmap(blocks.back(), bytes);
        else
          c10::free_cpu(blocks.back());
        heldBytes -= static_cast<int64_t>(bytes);
      }
    }
  }

  void *take(size_t bytes) {
    if (std::vector<void *> &shelf = free[bytes]; !shelf.empty()) {
      void *block = shelf.back();
      shelf.pop_back();
      return block;
    }
    const auto wanted = static_cast<int64_t>(bytes);
    shrinkTo(limitBytes - wanted);
    if (heldBytes > limitBytes - wanted)
      throw Error("its temporaries need at least ", heldBytes + wanted, " bytes, but the memory budget leaves ",
                  limitBytes, "; have the plan leave more with --workspace SIZE");
    void *block = bytes >= kLargeBytes
                      ? ::mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)
                      : c10::alloc_cpu(bytes);
    if (block == MAP_FAILED)
      throwSystemError("cannot allocate ", bytes, " bytes");
    heldBytes += wanted;
    return block;
  }

  std::map<size_t, std::vector<void *>, std::greater<>> free;
  int64_t heldBytes = 0;
  int64_t limitBytes = INT64_MAX;
};

namespace {

thread_local Pool *activePool = nullptr;

/// Four sizes to each doubling: batches of nearly the same shape share blocks, and under a quarter is wasted.
size_t blockSizeFor(size_t bytes) {
  constexpr size_t kSmallest = 256;
  const size_t step = std::max(std::bit_floor(bytes) / 4, kSmallest);
  return (bytes + step - 1) / step * step;
}

class PoolAllocator final : public c10::Allocator {
public:
  /// Installs the allocator on first use. It is never destroyed: tensors may be freed during exit.
  static PoolAllocator &instance() {
    static auto *const installed = new PoolAllocator();
    return *installed;
  }

  c10::DataPtr allocate(size_t bytes) override {
    if (activePool == nullptr || bytes == 0)
      return previous_->allocate(bytes);
    const size_t size = blockSizeFor(bytes);
    const std::scoped_lock lock(mutex_);
    void *block = activePool->shelves()->take(size);
    loans_[block] = {activePool->shelves(), size};
    return {block, block, &giveBack, c10::kCPU};
  }

  void setLimit(Pool::Shelves &shelves, int64_t bytes) {
    const std::scoped_lock lock(mutex_);
    shelves.limitBytes = bytes;
    shelves.shrinkTo(bytes);
  }

  c10::DeleterFnPtr raw_deleter() const override { return &giveBack; }
  void copy_data(void *to, const void *from, size_t bytes) const override { default_copy_data(to, from, bytes); }

private:
  struct Loan {
    std::shared_ptr<Pool::Shelves> shelves;
    size_t bytes = 0;
  };

  PoolAllocator() : previous_(c10::GetCPUAllocator()) { c10::SetCPUAllocator(this, /*priority=*/1); }

  /// Raw allocations come back here wherever they came from, so the address has to tell.
  static void giveBack(void *block) {
    PoolAllocator &self = instance();
    const std::scoped_lock lock(self.mutex_);
    if (auto loan = self.loans_.extract(block))
      loan.mapped().shelves->free[loan.mapped().bytes].push_back(block);
    else
      self.previous_->raw_deallocate(block);
  }

  c10::Allocator *previous_;
  std::mutex mutex_;
  std::unordered_map<void *, Loan> loans_;
};

} // namespace

Pool::Pool() : shelves_(std::make_shared<Shelves>()) { PoolAllocator::instance(); }

int64_t Pool::heldBytes() const { return shelves_->heldBytes; }

void Pool::setLimit(int64_t bytes) { PoolAllocator::instance().setLimit(*shelves_, bytes); }

Pool::Scope::Scope(Pool &pool) : outer_(std::exchange(activePool, &pool)) {}

Pool::Scope::~Scope() { activePool = outer_; }

} // namespace fsdpc
