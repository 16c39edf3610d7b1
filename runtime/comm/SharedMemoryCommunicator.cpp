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
      Ranges wholes;
      for (const Transfer &transfer : bucket)
        wholes.emplace_back(transfer.whole, transfer.shardBytes);
      run(Collective::ReduceScatter, group, wholes, 0, [&] {
        for (size_t number = 0; const Transfer &transfer : bucket)
          reduce(group, Reduction::Sum, transfer.dtype, number++,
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
      run(Collective::AllReduce, group, {std::as_bytes(values)}, static_cast<uint64_t>(reduction), [&] {
        reduce(group, reduction, Dtype::Double, 0, std::as_bytes(values), reinterpret_cast<std::byte *>(results),
               /*accumulate=*/false);
      });
    });
  }

  // Each member sums one slice, which no other reads from it meanwhile; then they gather the slices.
  void allReduceInPlace(Stream &stream, ProcessGroup group, std::vector<Transfer> bucket) override {
    std::vector<Piece> slices = slicesOf(group, bucket);
    stream.run([this, group, bucket = std::move(bucket), slices = std::move(slices)] {
      run(Collective::AllReduce, group, sourcesOf(slices), 0, [&] {
        for (size_t number = 0; number < bucket.size(); ++number) {
          const size_t range = (number * group.size) + group.indexOf(rank());
          const Piece &own = slices[range];
          reduce(group, Reduction::Sum, bucket[number].dtype, range, {own.source, static_cast<size_t>(own.bytes)},
                 own.target,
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

  using Ranges = std::vector<std::span<const std::byte>>;

  static Ranges sourcesOf(const std::vector<Piece> &pieces) {
    Ranges ranges;
    for (const Piece &piece : pieces)
      ranges.emplace_back(piece.source, piece.bytes);
    return ranges;
  }

  /// Calls `pull` once every member's input is ready, and returns once none reads ours any more. All members pass the
  /// same `signature`, and have ranges of the same sizes.
  template <typename Pull>
  void run(Collective kind, ProcessGroup group, const Ranges &sent, uint64_t signature, Pull pull) {
    HostGroup::Lane &own = group_.lane(rank(), laneOf(kind));
    for (size_t range = 0; range < sent.size(); ++range) {
      const auto [region, offset] = locate(sent[range].data(), sent[range].size());
      signature = mix({signature, region.number, sent[range].size()});
      if (range < own.offsets.size())
        own.offsets[range] = offset;
      else
        signature = mix({signature, static_cast<uint64_t>(offset)});
    }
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
    run(kind, group, sourcesOf(pieces), 0, [&] {
      for (size_t range = 0; range < pieces.size(); ++range) {
        const Piece &piece = pieces[range];
        if (piece.target == nullptr)
          continue;
        const std::byte *source = fetch(kind, group.member(piece.owner), range, piece.source,
                                        {piece.target, static_cast<size_t>(piece.bytes)});
        if (source != piece.target)
          std::memcpy(piece.target, source, piece.bytes);
      }
    });
  }

  /// What `peer` has where this rank has `address`, in the sent range of this number. Another rank's bytes are copied
  /// into `scratch`.
  const std::byte *fetch(Collective kind, int peer, size_t range, const std::byte *address,
                         std::span<std::byte> scratch) const {
    if (peer == rank())
      return address;
    const auto &own = group_.lane(rank(), laneOf(kind)).offsets;
    const int64_t shift = range < own.size() ? group_.lane(peer, laneOf(kind)).offsets[range] - own[range] : 0;
    const auto [region, offset] = locate(address, scratch.size());
    region.peers[peer].file.readAt(offset + shift, scratch);
    return scratch.data();
  }

  /// Combines every member's `values` from the first upwards, a chunk at a time.
  void reduce(ProcessGroup group, Reduction reduction, c10::ScalarType dtype, size_t range,
              std::span<const std::byte> values, std::byte *sums, bool accumulate,
              const decltype(Transfer::takeSums) &take = nullptr) {
    for (size_t first = 0; first < values.size(); first += kChunkBytes) {
      const size_t bytes = std::min(kChunkBytes, values.size() - first);
      const auto chunkOf = [&](int index, std::span<std::byte> scratch) {
        return fetch(Collective::AllReduce, group.member(index), range, values.data() + first, scratch.first(bytes));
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
