#include "runtime/state/Home.h"

namespace fsdpc {

void Home::commit() {
  if (!block_)
    memory_->commit(offset_, bytes_);
}

void Home::moveTo(Offload &offload, Space space, bool keepsContents) {
  if (space == this->space())
    return;
  Home moved(*memory_, offset_, bytes_);
  if (space != Space::Device)
    moved.block_ = std::make_unique<Offload::Block>(offload, space, bytes_);
  if (keepsContents) {
    moved.commit();
    forEachPiece(moved.bytes(), [&](int64_t offset, std::span<std::byte> piece) {
      offload.write(piece, [&](std::byte *host) { offload.read(bytes().subspan(offset, piece.size()), host); });
    });
  }
  if (!block_)
    memory_->release(offset_, bytes_);
  *this = std::move(moved);
}

} // namespace fsdpc
