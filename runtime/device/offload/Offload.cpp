#include "runtime/device/offload/Offload.h"

#include "runtime/device/cpu/CpuStreams.h"
#include "runtime/device/cpu/HostMemory.h"
#include "runtime/support/Error.h"

#include <ATen/core/Tensor.h>

#include <cstring>

namespace fsdpc {
namespace {

/// A GPU's staging buffers are the host's memory, and each of its chunks costs a call from the driver.
constexpr int64_t kGpuStagingBytes = int64_t{128} << 20;

} // namespace

Offload::Block::Block(Offload &owner, Space space, int64_t bytes) : owner_(owner) {
  const int64_t size = std::max<int64_t>(bytes, 1);
  if (space == Space::Host) {
    // The system would go on allocating until it kills a process.
    if (const int64_t available = availableBytes(); size > available)
      throw Error("cannot offload another ", size >> 20, " MiB to the host, which has ", available >> 20,
                  " MiB available; offload to a folder too, and plan with less --host-memory");
    bytes_ = pinned_.emplace(owner.device_, size).bytes().first(bytes);
  } else {
    fileOffset_ = owner.file().allocate(size);
    mapping_ = owner.file().map(fileOffset_, size);
    bytes_ = {mapping_.get(), static_cast<size_t>(bytes)};
  }
  owner.blocks_[bytes_.data()] = this;
}

Offload::Block::~Block() {
  owner_.blocks_.erase(bytes_.data());
  if (std::exchange(mapping_, nullptr) && owner_.file_)
    owner_.file_->free(fileOffset_, std::max<int64_t>(std::ssize(bytes_), 1));
}

DiskFile &Offload::file() {
  if (folder_.empty())
    throw Error("the program offloads to a disk, but there is no folder for that");
  return file_ ? *file_ : file_.emplace(folder_);
}

void Offload::reserveDisk(int64_t bytes) {
  if (bytes > 0)
    file().reserve(bytes);
}

const Offload::Block *Offload::findBlock(const void *address) const {
  const auto after = blocks_.upper_bound(static_cast<const std::byte *>(address));
  const Block *block = after != blocks_.begin() ? std::prev(after)->second : nullptr;
  return block != nullptr && std::less<>()(address, std::to_address(block->bytes_.end())) ? block : nullptr;
}

Space Offload::spaceOf(const void *address) const {
  const Block *block = findBlock(address);
  return block != nullptr ? block->space() : Space::Device;
}

void Offload::resizeArena(Space space, int64_t bytes) {
  arenas_.erase(space);
  if (bytes > 0)
    arenas_.try_emplace(space, *this, space, bytes);
}

std::span<std::byte> Offload::arenaIn(Space space) const {
  const auto found = arenas_.find(space);
  return found != arenas_.end() ? found->second.bytes() : std::span<std::byte>();
}

void Offload::check() const {
  if (hasFailed())
    throw Error("the disk has failed: ", failure_.message());
}

DiskPass Offload::beginPass(const Stream &stream) {
  const int64_t bytes = device_.torchDevice().is_cpu() ? schema::kCpuStagingBytes : kGpuStagingBytes;
  return {file(), failure_, staging_.try_emplace(&stream, device_, bytes).first->second.bytes().first(bytes)};
}

void Offload::addChunks(DiskPass &pass, std::span<const std::byte> stored, bool writes,
                        const std::function<void(int64_t, std::span<std::byte>)> &queueWork) {
  const Block &block = *findBlock(stored.data());
  const int64_t start = block.fileOffset_ + (stored.data() - block.bytes_.data());
  for (int64_t offset = 0; offset < std::ssize(stored); offset += pass.chunkBytes(1)) {
    const int64_t bytes = std::min(pass.chunkBytes(1), std::ssize(stored) - offset);
    const std::span staged(pass.stage(start + offset, bytes, !writes, writes), bytes);
    pass.endChunk([=] { queueWork(offset, staged); });
  }
}

void Offload::copyDirectly(Stream &stream, const Move &move, bool adds) {
  const auto &[source, target] = move;
  if (adds)
    device_.addOn(stream, device_.wrap(target.bytes, target.dtype), device_.wrap(source.bytes, source.dtype));
  else if (source.dtype != target.dtype)
    device_.copyOn(stream, device_.wrap(target.bytes, target.dtype), device_.wrap(source.bytes, source.dtype));
  else
    device_.copyBytes(stream, target.bytes.data(), source.bytes);
}

void Offload::copy(Stream &stream, std::span<const Move> moves, bool adds) {
  std::optional<DiskPass> pass;
  for (const Move &move : moves) {
    if (move.source.bytes.empty())
      continue;
    const bool writes = spaceOf(move.target.bytes.data()) == Space::Disk;
    if (!writes && spaceOf(move.source.bytes.data()) != Space::Disk) {
      copyDirectly(stream, move, adds);
      continue;
    }
    if (!pass)
      pass = beginPass(stream);
    const FlatTensor stored = writes ? move.target : move.source;
    const FlatTensor other = writes ? move.source : move.target;
    addChunks(*pass, stored.bytes, writes, [=, this, &stream](int64_t offset, std::span<std::byte> bytes) {
      const auto scaled = [&](int64_t size) { return bytesOf(other.dtype, size / bytesOf(stored.dtype)); };
      const FlatTensor staged{bytes, stored.dtype};
      const FlatTensor part{other.bytes.subspan(scaled(offset), scaled(std::ssize(bytes))), other.dtype};
      copyDirectly(stream, writes ? Move{part, staged} : Move{staged, part}, adds);
    });
  }
  if (pass)
    std::move(*pass).queueOn(stream);
}

void Offload::read(std::span<const std::byte> stored, std::byte *host) {
  if (stored.empty())
    return;
  const Space space = spaceOf(stored.data());
  if (space == Space::Device)
    device_.download(device_.computeStream(), host, stored);
  device_.computeStream().drain();
  if (space == Space::Host)
    std::ranges::copy(stored, host);
  if (space == Space::Disk) {
    DiskPass pass = beginPass(device_.computeStream());
    addChunks(pass, stored, /*writes=*/false,
              [&](int64_t offset, std::span<std::byte> staged) { std::ranges::copy(staged, host + offset); });
    InlineStream now;
    std::move(pass).queueOn(now);
  }
  check();
}

void Offload::write(std::span<std::byte> stored, const std::function<void(std::byte *)> &fill) {
  const Space space = stored.empty() ? Space::Device : spaceOf(stored.data());
  if (space == Space::Device)
    return device_.write(stored, fill);
  device_.computeStream().drain();
  if (space == Space::Host)
    return fill(stored.data());
  std::vector<std::byte> contents(stored.size());
  fill(contents.data());
  DiskPass pass = beginPass(device_.computeStream());
  addChunks(pass, stored, /*writes=*/true, [&](int64_t offset, std::span<std::byte> staged) {
    std::memcpy(staged.data(), contents.data() + offset, staged.size());
  });
  InlineStream now;
  std::move(pass).queueOn(now);
  check();
}

} // namespace fsdpc
