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
    : rank_(rank), mesh_(program.manifest().mesh), segments_(program.manifest().segments),
      parameters_(program.manifest().parameters), isTrainable_(segments_.size()), parameterSteps_(parameters_.size()) {
  constexpr int64_t kAlignmentBytes = 64;
  for (const Store store : kStores) {
    const auto index = static_cast<size_t>(store);
    int64_t bytes = 0;
    for (size_t segment = 0; segment < segments_.size(); ++segment) {
      offsetsBytes_[index].push_back(bytes);
      bytes += shardBytes(segment) * (isWhole(store) ? mesh_.shards : 1);
      bytes = (bytes + kAlignmentBytes - 1) / kAlignmentBytes * kAlignmentBytes;
    }
    stores_[index] = device.reserve(bytes);
    if (store == Store::Weights)
      stores_[index]->commit(0, bytes);
  }
  for (const BufferInfo &info : program.manifest().buffers)
    if (!info.constant)
      buffers_.push_back({info, makeBuffer(program, info, device)});
}

void State::checkLayout(const Manifest &other) const {
  const auto isSamePlace = [](const ParameterInfo &a, const ParameterInfo &b) {
    return static_cast<const TensorInfo &>(a) == b && a.segment == b.segment && a.offsetElements == b.offsetElements;
  };
  if (other.mesh != mesh_ || other.segments != segments_ ||
      !std::ranges::equal(other.parameters, parameters_, isSamePlace))
    throw Error("the program lays out its parameters differently from the one that training began with");
}

int64_t State::shardBytes(size_t segment) const {
  return bytesOf(segments_[segment].dtype, segments_[segment].elements / mesh_.shards);
}

std::span<std::byte> State::shard(Store store, size_t segment) const {
  const int64_t start = offsetsBytes_[static_cast<size_t>(store)][segment];
  return memory(store).bytes().subspan(start + (isWhole(store) ? shardIndex() * shardBytes(segment) : 0),
                                       shardBytes(segment));
}

std::byte *State::resident(size_t segment) const {
  return shard(Store::Weights, segment).data() - (shardIndex() * shardBytes(segment));
}

Part State::partIn(int shardNumber, Store store, size_t parameter) const {
  const ParameterInfo &info = parameters_[parameter];
  const int64_t shardElements = segments_[info.segment].elements / mesh_.shards;
  // Where the shard starts, counted from the parameter's first element.
  const int64_t start = (shardNumber * shardElements) - info.offsetElements;
  const int64_t first = std::clamp<int64_t>(start, 0, info.elements());
  const int64_t count = std::clamp<int64_t>(start + shardElements, 0, info.elements()) - first;
  return {first, count,
          shard(store, info.segment)
              .subspan(count > 0 ? bytesOf(info.dtype, first - start) : 0, bytesOf(info.dtype, count))};
}

Part State::held(Store store, size_t parameter) const {
  const ParameterInfo &info = parameters_[parameter];
  if (!isWhole(store))
    return owned(store, parameter);
  return {0,
          info.elements(),
          {resident(info.segment) + bytesOf(info.dtype, info.offsetElements), static_cast<size_t>(info.bytes())}};
}

void State::makeTrainable(size_t segment) {
  if (isTrainable_[segment])
    return;
  for (const Store store : {Store::Gradients, Store::Averages, Store::AverageSquares})
    stores_[static_cast<size_t>(store)]->commit(offsetsBytes_[static_cast<size_t>(store)][segment],
                                                shardBytes(segment));
  isTrainable_[segment] = true;
}

void State::setSteps(size_t parameter, int64_t steps) {
  if (steps > 0)
    makeTrainable(parameters_[parameter].segment);
  else if (parameterSteps_[parameter] > 0)
    for (const Store store : {Store::Averages, Store::AverageSquares})
      std::ranges::fill(owned(store, parameter).bytes, std::byte{0});
  parameterSteps_[parameter] = steps;
}

} // namespace fsdpc
