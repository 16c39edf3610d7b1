#pragma once

#include "runtime/support/File.h"

#include <future>
#include <memory>

namespace fsdpc {

/// A rank's file in the folder that it offloads to. It has no name, so no other user can open it, and it vanishes with
/// the process. It is read and written past the page cache, in whole pages.
class DiskFile {
public:
  /// Creates the folder if that is missing.
  explicit DiskFile(const std::filesystem::path &folder);
  DiskFile(const DiskFile &) = delete;
  DiskFile &operator=(const DiskFile &) = delete;
  ~DiskFile();

  /// Takes room on the disk now, so that later allocations cannot fail while they total no more than `bytes`.
  void reserve(int64_t bytes);
  /// Returns the offset of so many zeros.
  int64_t allocate(int64_t bytes);
  void free(int64_t offset, int64_t bytes);
  /// Shows a range at an address, for as long as the result lives. The system keeps that coherent with direct I/O.
  std::shared_ptr<std::byte> map(int64_t offset, int64_t bytes) const;

  /// The memory starts on a page, and must live until the result is ready.
  std::future<void> read(int64_t offset, std::span<std::byte> pages);
  std::future<void> write(int64_t offset, std::span<const std::byte> pages);

private:
  struct Workers;

  std::filesystem::path folder_;
  File file_;
  /// Offsets are never used twice. The bytes from `next_` to `end_` have room on the disk, and are not allocated yet.
  int64_t next_ = 0;
  int64_t end_ = 0;
  int64_t allocatedBytes_ = 0;
  std::unique_ptr<Workers> workers_;
};

} // namespace fsdpc
