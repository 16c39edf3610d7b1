#pragma once

#include "runtime/device/offload/Offload.h"

namespace fsdpc {

/// Where a rank stores one shard or one part of declared state. It always has addresses on the device, and may be
/// offloaded, which gives it others.
class Home {
public:
  Home() = default;
  Home(Memory &memory, int64_t offset, int64_t bytes) : memory_(&memory), offset_(offset), bytes_(bytes) {}

  Space space() const { return block_ ? block_->space() : Space::Device; }
  std::span<std::byte> bytes() const { return block_ ? block_->bytes() : memory_->bytes().subspan(offset_, bytes_); }
  /// Backs it with memory. What is offloaded has that from the start.
  void commit();
  /// Gives up the memory that it had. Unless it `keepsContents`, it is left without memory on the device, or with zeros
  /// elsewhere. No work on it may be in flight.
  void moveTo(Offload &offload, Space space, bool keepsContents);

private:
  Memory *memory_ = nullptr;
  int64_t offset_ = 0;
  int64_t bytes_ = 0;
  std::unique_ptr<Offload::Block> block_;
};

/// Calls `visit` with the offset and the bytes of each piece of a range. A piece is small enough to be held on the host
/// whatever the budget, and holds whole elements.
template <typename Byte, typename Visit> void forEachPiece(std::span<Byte> bytes, Visit visit) {
  constexpr int64_t kPieceBytes = int64_t{4} << 20;
  for (int64_t offset = 0; offset < std::ssize(bytes); offset += kPieceBytes)
    visit(offset, bytes.subspan(offset, std::min(kPieceBytes, std::ssize(bytes) - offset)));
}

} // namespace fsdpc
