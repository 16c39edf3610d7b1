#pragma once

#include <cstdint>
#include <memory>

namespace fsdpc {

/// Recycles the memory of ATen's temporaries, so that a steady step asks the system for none.
///
/// Only a thread inside a `Scope` draws from it. The rest of the process, such as a user's Python
/// code, keeps PyTorch's own allocator.
class Pool {
public:
  Pool();

  class Scope {
  public:
    explicit Scope(Pool &pool);
    Scope(const Scope &) = delete;
    Scope &operator=(const Scope &) = delete;
    ~Scope();

  private:
    Pool *outer_;
  };

  /// All that the pool has taken from the system, in use or not.
  int64_t heldBytes() const;

  /// From now on it gives idle blocks back to stay within this, and throws if that is not enough.
  void setLimit(int64_t bytes);

  struct Shelves;
  const std::shared_ptr<Shelves> &shelves() const { return shelves_; }

private:
  // Shared with the blocks in use, which a cache inside ATen may keep for longer than the pool lives.
  std::shared_ptr<Shelves> shelves_;
};

} // namespace fsdpc
