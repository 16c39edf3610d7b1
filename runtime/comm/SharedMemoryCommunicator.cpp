// Each rank pulls what it needs straight out of its peers' registered memory, so data is copied
// once and never staged. It reads through the memory's descriptor rather than a mapping: that is as
// fast, and the peers' pages do not count towards this rank's resident size.

#include "runtime/comm/SharedMemoryCommunicator.h"

#include "runtime/comm/HostCollectives.h"
#include "runtime/comm/HostGroup.h"
#include "runtime/support/Error.h"
#include "runtime/support/Hash.h"

#include <cstring>

namespace fsdpc {
namespace {

// Two chunks and their sum fit the second-level cache.
constexpr size_t kChunkBytes = 128 << 10;

class SharedMemoryCommunicator final : public Communicator {
public:
  explicit SharedMemoryCommunicator(const Job &job) : group_(job) {}

  int rank() const override { return group_.rank(); }
  int size() const override { return group_.size(); }

  std::vector<std::string> exchange(const std::string &message) override {
    std::vector<std::string> messages;
    for (Parcel &parcel : group_.exchange(message))
      messages.push_back(std::move(parcel.bytes));
    return messages;
  }

  void registerMemory(const Memory &memory) override {
    regions_.push_back({&memory, ++registrations_, group_.exchange("", memory.descriptor())});
  }

  void unregisterMemory(const Memory &memory) override {
    std::erase_if(regions_, [&](const Region &region) { return region.memory == &memory; });
  }

  void allGather(Stream &stream, ProcessGroup group, std::vector<Transfer> bucket) override {
    stream.run([this, group, pieces = piecesOfGather(group, rank(), bucket)] {
      collect(Collective::AllGather, group, pieces);
    });
  }

  void broadcast(Stream &stream, ProcessGroup group, std::vector<Piece> bucket) override {
    stream.run([this, group, bucket = std::move(bucket)] { collect(Collective::Broadcast, group, bucket); });
  }

  void reduceScatter(Stream &stream, ProcessGroup group, std::vector<Transfer> bucket, bool accumulate) override {
    stream.run([this, group, bucket = std::move(bucket), accumulate] {
      uint64_t signature = 0;
      for (const Transfer &transfer : bucket)
        signature = sign(signature, transfer.whole, transfer.shardBytes);
      run(Collective::ReduceScatter, group, signature, [&] {
        for (const Transfer &transfer : bucket)
          reduce(group, Reduction::Sum, transfer.dtype,
                 {transfer.whole + (group.indexOf(rank()) * transfer.shardBytes),
                  static_cast<size_t>(transfer.shardBytes)},
                 transfer.shard, accumulate, transfer.takeSums);
      });
    });
  }

  bool handsOnSums(ProcessGroup /*group*/) const override { return true; }

  void allReduce(Stream &stream, ProcessGroup group, Reduction reduction, std::span<const double> values,
                 double *results) override {
    stream.run([this, group, reduction, values, results] {
      run(Collective::AllReduce, group,
          sign(static_cast<uint64_t>(reduction), std::as_bytes(values).data(), values.size_bytes()), [&] {
            reduce(group, reduction, Dtype::Double, std::as_bytes(values), reinterpret_cast<std::byte *>(results),
                   /*accumulate=*/false);
          });
    });
  }

  // Each member sums one slice, which no other reads from it meanwhile; then they gather the slices.
  void allReduceInPlace(Stream &stream, ProcessGroup group, std::vector<Transfer> bucket) override {
    std::vector<Piece> slices = slicesOf(group, bucket);
    stream.run([this, group, bucket = std::move(bucket), slices = std::move(slices)] {
      run(Collective::AllReduce, group, sign(slices), [&] {
        for (size_t number = 0; number < bucket.size(); ++number) {
          const Piece &own = slices[(number * group.size) + group.indexOf(rank())];
          reduce(group, Reduction::Sum, bucket[number].dtype, {own.source, static_cast<size_t>(own.bytes)}, own.target,
                 /*accumulate=*/false);
        }
      });
      collect(Collective::AllReduce, group, slices);
    });
  }

  std::optional<int> findLostRank() const override { return group_.findLostRank(); }
  std::optional<int> findSilentRank() const override { return group_.findSilentRank(); }

private:
  struct Region {
    const Memory *memory;
    uint64_t number;
    /// By rank.
    std::vector<Parcel> peers;
  };

  std::pair<const Region &, int64_t> locate(const std::byte *address, size_t bytes) const {
    for (const Region &region : regions_) {
      const std::span<std::byte> range = region.memory->bytes();
      if (address >= range.data() && address + bytes <= range.data() + range.size())
        return {region, address - range.data()};
    }
    throw Error("a collective sends memory that is not registered");
  }

  /// Adds what is sent to a collective's signature.
  uint64_t sign(uint64_t signature, const std::byte *sent, size_t bytes) const {
    const auto [region, offset] = locate(sent, bytes);
    return mix({signature, region.number, static_cast<uint64_t>(offset), bytes});
  }

  uint64_t sign(const std::vector<Piece> &pieces) const {
    uint64_t signature = 0;
    for (const Piece &piece : pieces)
      signature = sign(signature, piece.source, piece.bytes);
    return signature;
  }

  /// Calls `pull` once every member's input is ready, and returns once none reads ours any more.
  template <typename Pull> void run(Collective kind, ProcessGroup group, uint64_t signature, Pull pull) {
    HostGroup::Lane &own = group_.lane(rank(), laneOf(kind));
    const uint32_t number = own.started.load() + 1;
    own.signature.store(mix({static_cast<uint64_t>(kind), signature}));
    HostGroup::publish(own.started, number);
    for (int index = 0; index < group.size; ++index) {
      const HostGroup::Lane &lane = group_.lane(group.member(index), laneOf(kind));
      group_.await(group.member(index), lane.started, number, describe(kind));
      if (lane.signature.load() != own.signature.load())
        group_.fail(HostGroup::Fault::OutOfStep, group.member(index), describe(kind));
    }
    pull();
    HostGroup::publish(own.finished, number);
    for (int index = 0; index < group.size; ++index)
      group_.await(group.member(index), group_.lane(group.member(index), laneOf(kind)).finished, number,
                   describe(kind));
  }

  void collect(Collective kind, ProcessGroup group, const std::vector<Piece> &pieces) {
    run(kind, group, sign(pieces), [&] {
      for (const Piece &piece : pieces) {
        if (piece.target == nullptr)
          continue;
        const std::byte *source =
            fetch(group.member(piece.owner), piece.source, {piece.target, static_cast<size_t>(piece.bytes)});
        if (source != piece.target)
          std::memcpy(piece.target, source, piece.bytes);
      }
    });
  }

  /// What `peer` has where this rank has `address`. Another rank's bytes are copied into `scratch`.
  const std::byte *fetch(int peer, const std::byte *address, std::span<std::byte> scratch) const {
    if (peer == rank())
      return address;
    const auto [region, offset] = locate(address, scratch.size());
    region.peers[peer].file.readAt(offset, scratch);
    return scratch.data();
  }

  /// Combines every member's `values` from the first upwards, a chunk at a time.
  void reduce(ProcessGroup group, Reduction reduction, c10::ScalarType dtype, std::span<const std::byte> values,
              std::byte *sums, bool accumulate, const decltype(Transfer::takeSums) &take = nullptr) {
    for (size_t first = 0; first < values.size(); first += kChunkBytes) {
      const size_t bytes = std::min(kChunkBytes, values.size() - first);
      const auto chunkOf = [&](int index, std::span<std::byte> scratch) {
        return fetch(group.member(index), values.data() + first, scratch.first(bytes));
      };
      const std::byte *soFar = chunkOf(0, scratch_->partial);
      for (int index = 1; index < group.size; ++index) {
        std::byte *target = index == group.size - 1 && !accumulate && !take ? sums + first : scratch_->partial.data();
        combineValues(reduction, dtype, target, soFar, chunkOf(index, scratch_->incoming), bytes);
        soFar = target;
      }
      if (take)
        take(static_cast<int64_t>(first), {soFar, bytes});
      else if (accumulate)
        combineValues(reduction, dtype, sums + first, sums + first, soFar, bytes);
      else if (soFar != sums + first)
        std::memcpy(sums + first, soFar, bytes);
    }
  }

  /// For the lane of the reductions.
  struct alignas(64) Scratch {
    std::array<std::byte, kChunkBytes> partial;
    std::array<std::byte, kChunkBytes> incoming;
  };

  HostGroup group_;
  std::vector<Region> regions_;
  uint64_t registrations_ = 0;
  std::unique_ptr<Scratch> scratch_ = std::make_unique<Scratch>();
};

} // namespace

std::unique_ptr<Communicator> joinSharedMemory(const Job &job) {
  return std::make_unique<SharedMemoryCommunicator>(job);
}

} // namespace fsdpc
