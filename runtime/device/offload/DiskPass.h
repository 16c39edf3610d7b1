#pragma once

#include "runtime/device/Stream.h"
#include "runtime/device/offload/DiskFile.h"

#include <mutex>

namespace fsdpc {

/// The first error of a disk. Work goes on after it, on zeros, so that no other rank waits for this one in vain.
class DiskFailure {
public:
  void note(const std::string &message);
  /// Empty while all is well.
  std::string message() const;

private:
  mutable std::mutex mutex_;
  std::string message_;
};

/// One pass over some ranges of a file, in chunks. Each chunk lies in a slot of a staging buffer while a stream works
/// on it. Meanwhile the next two are being read, and the last one written.
///
/// No two of the ranges that a pass writes may overlap, and it reads none that an earlier chunk writes.
class DiskPass {
public:
  static constexpr int64_t kSlots = 4;

  /// `staging` starts on a page. The passes that share it must be on one stream.
  DiskPass(DiskFile &file, DiskFailure &failure, std::span<std::byte> staging);

  /// The most that a chunk can hold in so many ranges.
  int64_t chunkBytes(int64_t ranges) const;
  /// Adds a range to the next chunk, and returns where its bytes will be.
  std::byte *stage(int64_t fileOffset, int64_t bytes, bool reads, bool writes);
  /// Ends the chunk. `queueWork` puts on the stream what is to be done with it.
  void endChunk(std::function<void()> queueWork);
  /// Queues the pass. When the stream has got past it, all is on the disk.
  void queueOn(Stream &stream) &&;

private:
  struct Progress;

  std::shared_ptr<Progress> progress_;
  std::vector<std::function<void()>> work_;
  int64_t usedBytes_ = 0;
};

} // namespace fsdpc
