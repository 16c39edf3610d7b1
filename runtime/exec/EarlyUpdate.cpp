#include "runtime/exec/EarlyUpdate.h"

#include <ATen/ops/zeros.h>

namespace fsdpc {
namespace {

enum Word : uint8_t { kOwnCount, kOwnFailure, kCount, kFailures };

/// A parameter's range, and where its gradients start in the shard.
struct Placed {
  UpdateRange range;
  int64_t offsetBytes;
};

/// The parts of the ranges whose gradients are in `sums`, which is the shard from `offsetBytes` on.
std::vector<UpdateRange> rangesIn(std::span<const Placed> all, int64_t offsetBytes, std::span<const std::byte> sums) {
  std::vector<UpdateRange> ranges;
  for (auto [range, start] : all) {
    const int64_t width = bytesOf(gradientDtypeOf(range.dtype));
    const int64_t first = std::max<int64_t>(0, offsetBytes - start) / width;
    range.elements = std::min(range.elements, (offsetBytes + std::ssize(sums) - start) / width) - first;
    if (range.elements <= 0)
      continue;
    const auto advanced = [&](void *data, int64_t bytes) { return static_cast<std::byte *>(data) + (first * bytes); };
    range.weights = advanced(range.weights, bytesOf(range.dtype));
    range.gradients = const_cast<std::byte *>(sums.data()) + (start + (first * width) - offsetBytes);
    range.first = advanced(range.first, width);
    range.second = advanced(range.second, width);
    range.master += first;
    range.rounded = range.rounded != nullptr ? range.rounded + first : nullptr;
    ranges.push_back(range);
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

GradientScale EarlyUpdate::scale() const {
  return {.count = word(kCount).const_data_ptr<double>(), .failures = word(kFailures).const_data_ptr<double>()};
}

void EarlyUpdate::reset() {
  hasBegun_ = false;
  word(kOwnFailure).zero_();
  squares_.zero_();
}

void EarlyUpdate::enter() {
  device_.computeStream().run([this] { hasBegun_ = isTorn_ = false; });
}

void EarlyUpdate::noteFailure() {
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
  communicator_.allReduce(stream, state_.replica(), {word(kOwnCount).const_data_ptr<double>(), 2},
                          word(kCount).data_ptr<double>());
}

void EarlyUpdate::reduceAndApply(Stream &stream, std::span<const int64_t> segments, std::vector<Transfer> bucket) {
  const bool isOnePass = communicator_.handsOnSums(state_.replica());
  std::vector<std::function<void()>> afterwards;
  for (size_t number = 0; number < bucket.size(); ++number) {
    Transfer &transfer = bucket[number];
    std::vector<Placed> all;
    for (const UpdateRange &range : optimizer_.rangesIn(segments.subspan(number, 1)))
      all.push_back({range, static_cast<std::byte *>(range.gradients) - transfer.shard});
    transfer.shard = transfer.whole + (state_.shardIndex() * transfer.shardBytes);
    double *squares = squares_.data_ptr<double>() + segments[number];
    if (isOnePass)
      transfer.takeSums = [this, all, squares, by = scale()](int64_t offsetBytes, std::span<const std::byte> sums) {
        double ofChunk = 0;
        device_.update(rangesIn(all, offsetBytes, sums), by, &ofChunk);
        *squares += ofChunk;
      };
    else
      afterwards.emplace_back([this,
                               ranges = rangesIn(all, 0, {transfer.shard, static_cast<size_t>(transfer.shardBytes)}),
                               squares, by = scale()] { device_.update(ranges, by, squares); });
  }
  communicator_.reduceScatter(stream, state_.replica(), std::move(bucket), /*accumulate=*/false);
  for (std::function<void()> &apply : afterwards)
    stream.run(std::move(apply));
}

void EarlyUpdate::finish(double *squares) {
  device_.computeStream().run([this, squares] { device_.wrap(squares, {}, Dtype::Double).copy_(squares_.sum()); });
}

} // namespace fsdpc
