#include "runtime/exec/EagerCollectives.h"

#include "runtime/exec/Trainer.h"

namespace fsdpc {
namespace {

/// A staging buffer is as large as the largest tensor, and at least this large, so that small tensors travel together.
constexpr int64_t kHostBucketBytes = 4 << 20;
constexpr int64_t kGpuBucketBytes = 256 << 20;

void queueZeros(Device &device, Stream &stream, std::span<std::byte> bytes) {
  stream.run([tensor = device.wrap(bytes)] { tensor.zero_(); });
}

} // namespace

int64_t EagerCollectives::start(fsdpc_stream kind, std::span<const Whole> wholes, const Issue &issue) {
  const State &state = trainer_.state();
  Device &device = trainer_.device();
  const auto segmentOf = [&](const Whole &whole) { return state.parameters()[whole.parameter].segment; };
  const auto dtypeOf = [&](const Whole &whole) {
    return kind == FSDPC_STREAM_GATHER ? whole.dtype : gradientDtypeOf(state.parameters()[whole.parameter].dtype);
  };
  const auto paddedBytes = [&](const Whole &whole) {
    return bytesOf(dtypeOf(whole), state.segments()[segmentOf(whole)].elements);
  };
  if (state.segments().size() != state.parameters().size())
    throw Error("single parameters can be gathered and reduced only in the layout per_param");
  trainer_.registerState();

  int64_t total = 0;
  int64_t largest = kPartAlignmentBytes;
  for (const Whole &whole : wholes) {
    total += alignedForPart(paddedBytes(whole));
    largest = std::max(largest, alignedForPart(paddedBytes(whole)));
  }
  const int64_t needed = std::max(largest, std::min(total, device.isHost() ? kHostBucketBytes : kGpuBucketBytes));
  std::unique_ptr<Memory> &staging = staging_[kind];
  if (!staging || std::ssize(staging->bytes()) < needed)
    trainer_.reallocate(staging, needed, "a staging buffer");

  Stream &stream = device.stream(kind);
  stream.wait(device.computeStream().record());
  std::vector<Staged> bucket;
  int64_t offset = 0;
  for (const Whole &whole : wholes) {
    if (paddedBytes(whole) == 0)
      continue;
    if (offset + paddedBytes(whole) > needed) {
      issue(stream, std::exchange(bucket, {}));
      offset = 0;
    }
    const std::span place = staging->bytes().subspan(offset, paddedBytes(whole));
    bucket.push_back({whole, segmentOf(whole), dtypeOf(whole), place,
                      place.first(bytesOf(dtypeOf(whole), state.parameters()[whole.parameter].elements()))});
    offset += alignedForPart(paddedBytes(whole));
  }
  if (!bucket.empty())
    issue(stream, bucket);
  tickets_[++lastTicket_] = stream.record();
  return lastTicket_;
}

int64_t EagerCollectives::gather(std::span<const Whole> wholes) {
  const State &state = trainer_.state();
  Device &device = trainer_.device();
  return start(FSDPC_STREAM_GATHER, wholes, [&](Stream &stream, std::span<const Staged> bucket) {
    std::vector<Transfer> transfers;
    for (const Staged &staged : bucket) {
      const int64_t shardBytes = std::ssize(staged.place) / state.mesh().shards;
      const std::span own = staged.place.subspan(state.shardIndex() * shardBytes, shardBytes);
      const Move move{{state.shard(Store::Weights, staged.segment), state.segments()[staged.segment].dtype},
                      {own, staged.dtype}};
      state.offload().copy(stream, {&move, 1}, /*adds=*/false);
      transfers.push_back({own.data(), staged.place.data(), shardBytes, staged.dtype});
    }
    ++trainer_.counters_.allGathers;
    trainer_.communicator().allGather(stream, state.replica(), std::move(transfers));
    for (const Staged &staged : bucket)
      if (staged.whole.data != nullptr)
        device.copyOn(stream, device.wrap({staged.whole.data, staged.used.size()}), device.wrap(staged.used));
  });
}

int64_t EagerCollectives::reduce(std::span<const Whole> wholes) {
  State &state = trainer_.state();
  Device &device = trainer_.device();
  Communicator &communicator = trainer_.communicator();
  for (const Whole &whole : wholes)
    state.provideGradients(state.parameters()[whole.parameter].segment);
  return start(FSDPC_STREAM_REDUCE, wholes, [&](Stream &stream, std::span<const Staged> bucket) {
    const bool adds = std::ranges::any_of(bucket, [](const Staged &staged) { return staged.whole.adds; });
    std::vector<Transfer> transfers;
    std::vector<Move> earlier;
    std::vector<Move> sums;
    // An offloaded shard's sum is completed in the rank's own place in the staging buffer.
    const bool isOffloaded = std::ranges::any_of(
        bucket, [&](const Staged &staged) { return state.places()[staged.segment].gradient != Space::Device; });
    for (const Staged &staged : bucket) {
      const std::span shard = state.shard(Store::Gradients, staged.segment);
      // The replicas are summed afterwards, so only the first of them may bring the earlier sum along.
      if (adds && (!staged.whole.adds || state.rank() >= state.mesh().shards))
        queueZeros(device, stream, shard);
      const bool hasValues = staged.whole.data != nullptr;
      if (hasValues)
        device.copyOn(stream, device.wrap(staged.used, staged.dtype),
                      device.wrap(staged.whole.data, {state.parameters()[staged.whole.parameter].elements()},
                                  staged.whole.dtype));
      if (const std::span rest = staged.place.subspan(hasValues ? staged.used.size() : 0); !rest.empty())
        queueZeros(device, stream, rest);
      const std::span own = isOffloaded ? staged.place.subspan(state.shardIndex() * shard.size(), shard.size()) : shard;
      transfers.push_back({own.data(), staged.place.data(), std::ssize(shard), staged.dtype});
      if (isOffloaded) {
        earlier.push_back({{shard, staged.dtype}, {own, staged.dtype}});
        sums.push_back({{own, staged.dtype}, {shard, staged.dtype}});
      }
    }
    ++trainer_.counters_.reduceScatters;
    communicator.reduceScatter(stream, state.replica(), transfers, adds && !isOffloaded);
    if (adds)
      state.offload().copy(stream, earlier, /*adds=*/true);
    if (state.mesh().ranks > state.mesh().shards) {
      ++trainer_.counters_.allReduces;
      communicator.allReduceInPlace(stream, state.holdersOf(state.shardIndex()), std::move(transfers));
    }
    state.offload().copy(stream, sums, /*adds=*/false);
  });
}

void EagerCollectives::wait(int64_t ticket) {
  const auto found = tickets_.extract(ticket);
  if (found.empty())
    throw Error("there is no collective number ", ticket, " to wait for");
  trainer_.device().computeStream().wait(found.mapped());
  trainer_.communicator().check();
}

} // namespace fsdpc
