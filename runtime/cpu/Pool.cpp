#include "runtime/cpu/Pool.h"

#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/alloc_cpu.h>

#include <bit>
#include <mutex>
#include <unordered_map>
#include <vector>

namespace fsdpc {

struct Pool::Shelves {
  Shelves() = default;
  Shelves(const Shelves &) = delete;
  Shelves &operator=(const Shelves &) = delete;
  ~Shelves() {
    for (const auto &[bytes, blocks] : free)
      for (void *block : blocks)
        c10::free_cpu(block);
  }

  std::unordered_map<size_t, std::vector<void *>> free;
  int64_t heldBytes = 0;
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
    std::vector<void *> &shelf = activePool->shelves()->free[size];
    if (shelf.empty()) {
      shelf.push_back(c10::alloc_cpu(size));
      activePool->shelves()->heldBytes += static_cast<int64_t>(size);
    }
    void *block = shelf.back();
    shelf.pop_back();
    loans_[block] = {activePool->shelves(), size};
    return {block, block, &giveBack, c10::kCPU};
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

Pool::Scope::Scope(Pool &pool) : outer_(std::exchange(activePool, &pool)) {}

Pool::Scope::~Scope() { activePool = outer_; }

} // namespace fsdpc
