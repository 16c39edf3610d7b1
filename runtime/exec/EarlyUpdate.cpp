#include "runtime/exec/EarlyUpdate.h"

#include <ATen/ops/reciprocal.h>
#include <ATen/ops/zeros.h>

namespace fsdpc {
namespace {

enum Word : uint8_t { kOwnCount, kOwnFailure, kCount, kFailures, kScale };

/// The parts of the ranges whose gradients are in `sums`, which stands for the shard's bytes from `start` on.
std::vector<UpdateRange> rangesIn(std::span<const UpdateRange> all, const std::byte *start,
                                  std::span<const std::byte> sums) {
  std::vector<UpdateRange> ranges;
  for (const UpdateRange &range : all) {
    const int64_t width = range.elementBytes[0];
    const int64_t offsetBytes = static_cast<const std::byte *>(range.tensors[0]) - start;
    const int64_t first = std::max<int64_t>(0, -offsetBytes) / width;
    const int64_t count = std::min(range.elements, (std::ssize(sums) - offsetBytes) / width) - first;
    if (count > 0)
      ranges.emplace_back(range.slice(first, count)).tensors[0] =
          const_cast<std::byte *>(sums.data()) + (offsetBytes + (first * width));
  }
  return ranges;
}

} // namespace

EarlyUpdate::EarlyUpdate(State &state, Communicator &communicator, const Optimizer &optimizer)
    : state_(state), device_(state.device()), communicator_(communicator), optimizer_(optimizer),
      squares_(
          at::zeros({std::ssize(state.segments())}, at::TensorOptions(Dtype::Double).device(device_.torchDevice()))) {}

at::Tensor EarlyUpdate::word(int64_t number) const {
  return device_.wrap(state_.words().bytes(), Dtype::Double)[number];
}

void EarlyUpdate::arm() {
  isArmed_ = true;
  hasBegun_ = false;
  word(kOwnFailure).zero_();
  squares_.zero_();
}

void EarlyUpdate::enter() {
  device_.computeStream().run([this] { hasBegun_ = isTorn_ = false; });
}

void EarlyUpdate::noteFailure() {
  if (!isArmed_)
    return;
  if (hasBegun_)
    isTorn_ = true;
  else
    word(kOwnFailure).fill_(1);
}

void EarlyUpdate::begin(const at::Tensor &count) {
  Stream &stream = device_.stream(FSDPC_STREAM_REDUCE);
  device_.computeStream().run([this, count] {
    hasBegun_ = true;
    word(kOwnCount).copy_(count);
  });
  stream.wait(device_.computeStream().record());
  communicator_.allReduce(stream, state_.replica(), Reduction::Sum, {word(kOwnCount).const_data_ptr<double>(), 2},
                          word(kCount).data_ptr<double>());
  // Without any samples the gradients count as 0.
  stream.run([total = word(kCount), scale = word(kScale)]() mutable {
    at::reciprocal_out(scale, total).nan_to_num_(/*nan=*/NAN, /*posinf=*/0, /*neginf=*/0);
  });
}

void EarlyUpdate::reduceAndApply(Stream &stream, ProcessGroup group, std::span<const int64_t> segments,
                                 std::vector<Transfer> bucket) {
  const bool isOnePass = communicator_.handsOnSums(group) && &stream != &device_.computeStream();
  const auto *words = reinterpret_cast<const double *>(state_.words().bytes().data());
  const double *scale = words + kScale;
  const double *skip = words + kFailures;
  std::vector<std::function<void()>> afterwards;
  for (size_t number = 0; number < bucket.size(); ++number) {
    Transfer &transfer = bucket[number];
    const std::vector<UpdateRange> &all = optimizer_.rangesIn(segments[number]);
    const std::byte *shard =
        std::exchange(transfer.shard, transfer.whole + (group.indexOf(state_.rank()) * transfer.shardBytes));
    double *squares = squares_.data_ptr<double>() + segments[number];
    const auto summed = [&] {
      return rangesIn(all, shard, {transfer.shard, static_cast<size_t>(transfer.shardBytes)});
    };
    if (state_.places()[segments[number]] != Places())
      afterwards.emplace_back(
          [=, this, &stream, ranges = summed()] { state_.offload().update(stream, ranges, scale, skip, squares); });
    else if (isOnePass)
      transfer.takeSums = [=, this](int64_t offsetBytes, std::span<const std::byte> sums) {
        double ofChunk = 0;
        device_.update(rangesIn(all, shard + offsetBytes, sums), scale, skip, &ofChunk, /*adds=*/false);
        *squares += ofChunk;
      };
    else
      afterwards.emplace_back([=, this, &stream, ranges = summed()] {
        stream.run([=, this] { device_.update(ranges, scale, skip, squares, /*adds=*/false); });
      });
  }
  communicator_.reduceScatter(stream, group, std::move(bucket), /*accumulate=*/false);
  for (const std::function<void()> &queue : afterwards)
    queue();
}

void EarlyUpdate::finish(double *squares) {
  device_.computeStream().run([this, squares] { device_.wrap(squares, {}, Dtype::Double).copy_(squares_.sum()); });
}

} // namespace fsdpc
