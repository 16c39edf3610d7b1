// Each rank pulls what it needs straight out of its peers' registered memory, so data is copied
// once and never staged. It reads through the memory's descriptor rather than a mapping: that is as
// fast, and the peers' pages do not count towards this rank's resident size.

#include "runtime/comm/SharedMemoryCommunicator.h"

#include "runtime/comm/HostGroup.h"
#include "runtime/cpu/kernels/Vector.h"
#include "runtime/support/Error.h"
#include "runtime/support/Hash.h"

#include <cstring>

namespace fsdpc {
namespace {

// Two chunks and their sum fit the second-level cache.
constexpr size_t kChunkBytes = 128 << 10;

FSDPC_VECTORISED void add(float *sums, const float *a, const float *b, size_t count) {
#pragma omp simd
  for (size_t i = 0; i < count; ++i)
    sums[i] = a[i] + b[i];
}

void add(double *sums, const double *a, const double *b, size_t count) {
  for (size_t i = 0; i < count; ++i)
    sums[i] = a[i] + b[i];
}

struct Kind {
  const char *name;
  size_t lane;
  uint64_t code;
};
constexpr Kind kAllGather = {"an all-gather", 0, 1};
constexpr Kind kReduceScatter = {"a reduce-scatter", 1, 2};
constexpr Kind kAllReduce = {"an all-reduce", 1, 3};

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

  void allGather(Stream &stream, std::vector<Transfer> bucket) override {
    stream.runOnHost([this, bucket = std::move(bucket)] {
      run(kAllGather, signatureOf(bucket, &Transfer::shard), [&] {
        for (const Transfer &transfer : bucket) {
          for (int peer = 0; peer < size(); ++peer) {
            const std::span<std::byte> place(transfer.whole + (peer * transfer.shardBytes), transfer.shardBytes);
            if (const std::byte *source = fetch(peer, transfer.shard, place); source != place.data())
              std::memcpy(place.data(), source, place.size());
          }
        }
      });
    });
  }

  void reduceScatter(Stream &stream, std::vector<Transfer> bucket, bool accumulate) override {
    stream.runOnHost([this, bucket = std::move(bucket), accumulate] {
      run(kReduceScatter, signatureOf(bucket, &Transfer::whole), [&] {
        for (const Transfer &transfer : bucket)
          sum(std::span(reinterpret_cast<const float *>(transfer.whole + (rank() * transfer.shardBytes)),
                        transfer.shardBytes / sizeof(float)),
              reinterpret_cast<float *>(transfer.shard), accumulate);
      });
    });
  }

  void allReduce(Stream &stream, std::span<const double> values, double *sums) override {
    stream.runOnHost([this, values, sums] {
      run(kAllReduce, signatureOf(std::as_bytes(values).data(), values.size_bytes()),
          [&] { sum(values, sums, /*accumulate=*/false); });
    });
  }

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

  uint64_t signatureOf(const std::byte *sent, size_t bytes) const {
    const auto [region, offset] = locate(sent, bytes);
    return mix({region.number, static_cast<uint64_t>(offset), bytes});
  }

  uint64_t signatureOf(const std::vector<Transfer> &bucket, std::byte *Transfer::*sent) const {
    uint64_t signature = 0;
    for (const Transfer &transfer : bucket)
      signature = mix({signature, signatureOf(transfer.*sent, transfer.shardBytes)});
    return signature;
  }

  /// Calls `pull` once every rank's input is ready, and returns once no rank reads ours any more.
  template <typename Pull> void run(const Kind &kind, uint64_t signature, Pull pull) {
    HostGroup::Lane &own = group_.lane(rank(), kind.lane);
    const uint32_t number = own.started.load() + 1;
    own.signature.store(mix({kind.code, signature}));
    HostGroup::publish(own.started, number);
    for (int peer = 0; peer < size(); ++peer) {
      const HostGroup::Lane &lane = group_.lane(peer, kind.lane);
      group_.await(peer, lane.started, number, kind.name);
      if (lane.signature.load() != own.signature.load())
        group_.fail(HostGroup::Fault::OutOfStep, peer, kind.name);
    }
    pull();
    HostGroup::publish(own.finished, number);
    for (int peer = 0; peer < size(); ++peer)
      group_.await(peer, group_.lane(peer, kind.lane).finished, number, kind.name);
  }

  /// What `peer` has where this rank has `address`. Another rank's bytes are copied into `room`.
  const std::byte *fetch(int peer, const std::byte *address, std::span<std::byte> room) const {
    if (peer == rank())
      return address;
    const auto [region, offset] = locate(address, room.size());
    region.peers[peer].file.readAt(offset, room);
    return room.data();
  }

  /// Sums every rank's `values` from rank 0 upwards, a chunk at a time.
  template <typename Number> void sum(std::span<const Number> values, Number *sums, bool accumulate) {
    constexpr size_t kChunk = kChunkBytes / sizeof(Number);
    auto *partial = reinterpret_cast<Number *>(scratch_->partial.data());
    for (size_t first = 0; first < values.size(); first += kChunk) {
      const size_t count = std::min(kChunk, values.size() - first);
      const auto chunkOf = [&](int peer, std::span<std::byte> room) {
        return reinterpret_cast<const Number *>(
            fetch(peer, std::as_bytes(values.subspan(first)).data(), room.first(count * sizeof(Number))));
      };
      const Number *soFar = chunkOf(0, scratch_->partial);
      for (int peer = 1; peer < size(); ++peer) {
        Number *target = peer == size() - 1 && !accumulate ? sums + first : partial;
        add(target, soFar, chunkOf(peer, scratch_->incoming), count);
        soFar = target;
      }
      if (accumulate)
        add(sums + first, sums + first, soFar, count);
      else if (soFar != sums + first)
        std::memcpy(sums + first, soFar, count * sizeof(Number));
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
