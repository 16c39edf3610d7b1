#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace fsdpc {

/// A range of a device's addresses that never moves. It takes memory only where it is committed.
class Memory {
public:
  virtual ~Memory() = default;

  virtual std::span<std::byte> bytes() const = 0;
  /// Backs a range with zeroed memory. What is committed already keeps its contents.
  virtual void commit(int64_t offset, int64_t size) = 0;
  /// Gives back what it can of a range that was reserved and then committed. No work on it may be in flight.
  virtual void release(int64_t offset, int64_t size) = 0;
  /// For host memory: a file descriptor through which other processes on this host can reach it.
  virtual int descriptor() const { return -1; }
  /// Whether it is one allocation on a GPU, of the kind that NCCL can register.
  virtual bool isRegistrable() const { return false; }
};

} // namespace fsdpc
