#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace fsdpc {

inline constexpr int64_t kHugePageBytes = int64_t{2} << 20;

/// Private anonymous memory that starts on a huge page.
class AlignedMapping {
public:
  /// `protection` and `flags` are those of `mmap`.
  AlignedMapping(size_t size, int protection, int flags = 0);
  AlignedMapping(const AlignedMapping &) = delete;
  AlignedMapping &operator=(const AlignedMapping &) = delete;
  ~AlignedMapping();

  std::span<std::byte> bytes() const { return bytes_; }

private:
  std::span<std::byte> whole_;
  std::span<std::byte> bytes_;
};

} // namespace fsdpc
