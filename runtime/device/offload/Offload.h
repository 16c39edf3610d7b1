#pragma once

#include "runtime/device/Device.h"
#include "runtime/device/HostPages.h"
#include "runtime/device/offload/DiskPass.h"
#include "runtime/support/Dtype.h"
#include "schema/Spaces.h"

namespace fsdpc {

using schema::Space;

/// A row-major tensor in any space.
struct FlatTensor {
  std::span<std::byte> bytes;
  Dtype dtype;
};

/// One pair of a bucket.
struct Move {
  FlatTensor source;
  FlatTensor target;
};

/// A rank's memory off its device: pinned memory of the host, and a file. Everything in them has an address, by which
/// the functions here tell where it is. They take addresses on the device too.
class Offload {
public:
  /// Zeros in the host's memory or on the disk. A script may use the addresses as those of the host.
  class Block {
  public:
    Block(Offload &owner, Space space, int64_t bytes);
    Block(const Block &) = delete;
    Block &operator=(const Block &) = delete;
    ~Block();

    Space space() const { return pinned_ ? Space::Host : Space::Disk; }
    std::span<std::byte> bytes() const { return bytes_; }

  private:
    friend Offload;

    Offload &owner_;
    std::optional<HostPages> pinned_;
    int64_t fileOffset_ = 0;
    std::shared_ptr<std::byte> mapping_;
    std::span<std::byte> bytes_;
  };

  /// The folder is not touched before something goes to the disk.
  Offload(Device &device, std::filesystem::path folder) : device_(device), folder_(std::move(folder)) {}

  /// Makes sure that the disk has room for blocks of so many bytes in all.
  void reserveDisk(int64_t bytes);
  Space spaceOf(const void *address) const;
  /// Gives the activations of a program their arena in a space. No work may be in flight.
  void resizeArena(Space space, int64_t bytes);
  std::span<std::byte> arenaIn(Space space) const;

  /// Queues copies, as `fsdp.copy` describes them.
  void copy(Stream &stream, std::span<const Move> moves, bool adds);
  /// Queues `Device::update`, adding to `*squares`.
  void update(Stream &stream, std::span<const UpdateRange> ranges, const double *scale, const double *skip,
              double *squares);
  /// The same on a GPU's host. No tensor is on the device, the kernels are the CPU's, and their numbers lie in
  /// `numbers`.
  void updateOnHost(Stream &stream, std::span<const UpdateRange> ranges, const std::shared_ptr<void> &numbers,
                    const double *scale, const double *skip, double *squares);

  /// These two follow the compute stream's work, and throw if the disk fails. The second has `fill` write the contents.
  void read(std::span<const std::byte> stored, std::byte *host);
  void write(std::span<std::byte> stored, const std::function<void(std::byte *)> &fill);

  /// After an error of the disk, nothing that is stored or computed can be trusted.
  bool hasFailed() const { return !failure_.message().empty(); }
  void check() const;

private:
  /// Queues the work on some ranges, of which no tensor is on the disk.
  using ApplyUpdate = std::function<void(std::vector<UpdateRange>)>;

  const Block *findBlock(const void *address) const;
  DiskFile &file();
  DiskPass beginPass(const Stream &stream);
  /// Adds the chunks of one range of the disk. `queueWork` gets the offset of each, and where it is staged.
  void addChunks(DiskPass &pass, std::span<const std::byte> stored, bool writes,
                 const std::function<void(int64_t, std::span<std::byte>)> &queueWork);
  /// Copies between tensors that are not on the disk.
  void copyDirectly(Stream &stream, const Move &move, bool adds);
  void streamThrough(Stream &stream, std::span<const UpdateRange> ranges, const ApplyUpdate &apply);

  Device &device_;
  std::filesystem::path folder_;
  DiskFailure failure_;
  std::map<const Stream *, HostPages> staging_;
  std::optional<DiskFile> file_;
  /// The scale, the skip and the squares of an update on the host.
  std::optional<HostPages> words_;
  /// By their first addresses.
  std::map<const std::byte *, const Block *> blocks_;
  std::map<Space, Block> arenas_;
};

} // namespace fsdpc
