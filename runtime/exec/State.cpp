#include "runtime/exec/State.h"

#include "runtime/support/Error.h"

#include <ATen/ops/zeros.h>

#include <algorithm>

namespace fsdpc {

at::Tensor makeBuffer(const Program &program, const BufferInfo &info, const Device &device) {
  const at::Tensor tensor = at::zeros(info.shape, info.dtype);
  std::ranges::copy(program.valueOf(info), bytesOf(tensor).begin());
  return tensor.to(device.torchDevice());
}

State::State(const Program &program, Device &device, int rank)
    : rank_(rank), segments_(program.manifest().segments), parameters_(program.manifest().parameters),
      isTrainable_(segments_.size()), parameterSteps_(parameters_.size()) {
  int64_t bytes = 0;
  for (const SegmentInfo &segment : segments_) {
    offsetsBytes_.push_back(bytes);
    bytes += segment.shardBytes();
  }
  for (std::unique_ptr<Memory> &store : stores_)
    store = device.reserve(bytes);
  stores_[static_cast<size_t>(Store::Weights)]->commit(0, bytes);
  for (const BufferInfo &info : program.manifest().buffers)
    if (!info.constant)
      buffers_.push_back({info, makeBuffer(program, info, device)});
}

void State::checkLayout(const Manifest &other) const {
  const auto isSamePlace = [](const ParameterInfo &a, const ParameterInfo &b) {
    return static_cast<const TensorInfo &>(a) == b && a.segment == b.segment && a.offsetElements == b.offsetElements;
  };
  if (other.segments != segments_ || !std::ranges::equal(other.parameters, parameters_, isSamePlace))
    throw Error("the program lays out its parameters differently from the one that training began with");
}

std::byte *State::shard(Store store, size_t segment) const {
  return memory(store).bytes().data() + offsetsBytes_[segment];
}

Part State::partOf(size_t parameter) const {
  const ParameterInfo &info = parameters_[parameter];
  const SegmentInfo &segment = segments_[info.segment];
  const int64_t shardStart = rank_ * segment.shardElements();
  const int64_t first = std::clamp<int64_t>(shardStart - info.offsetElements, 0, info.elements());
  const int64_t end =
      std::clamp<int64_t>(shardStart + segment.shardElements() - info.offsetElements, 0, info.elements());
  return {first, end - first, end > first ? info.offsetElements + first - shardStart : 0};
}

std::span<std::byte> State::bytesOf(Store store, size_t parameter) const {
  const ParameterInfo &info = parameters_[parameter];
  const Part part = partOf(parameter);
  return {shard(store, info.segment) + fsdpc::bytesOf(info.dtype, part.shardOffset),
          static_cast<size_t>(fsdpc::bytesOf(info.dtype, part.elements))};
}

void State::makeTrainable(size_t segment) {
  if (isTrainable_[segment])
    return;
  for (const Store store : {Store::Gradients, Store::Averages, Store::AverageSquares})
    stores_[static_cast<size_t>(store)]->commit(offsetsBytes_[segment], segments_[segment].shardBytes());
  isTrainable_[segment] = true;
}

} // namespace fsdpc
