#pragma once

#include "runtime/device/AlignedMapping.h"
#include "runtime/device/Memory.h"
#include "runtime/support/File.h"

namespace fsdpc {

/// Host memory in an anonymous file. It has no name, so nothing is left behind and no other user
/// can open it, and the size of /dev/shm does not limit it.
class HostMemory final : public Memory {
public:
  explicit HostMemory(int64_t bytes);
  /// Maps the memory that another process made.
  explicit HostMemory(File file);

  std::span<std::byte> bytes() const override { return mapping_.bytes(); }
  void commit(int64_t offset, int64_t size) override;
  void release(int64_t offset, int64_t size) override;
  int descriptor() const override { return file_.descriptor(); }

private:
  File file_;
  /// Huge pages need an aligned address, so the file is mapped over this.
  AlignedMapping mapping_;
};

/// With swap.
int64_t machineBytes();
/// What the system could give now, without swapping.
int64_t availableBytes();
/// The most memory that this process has had resident.
int64_t peakResidentBytes();

/// Asks for all the pages of memory that is about to be written, which is faster than a fault for each.
void prefault(std::span<std::byte> memory);

} // namespace fsdpc
