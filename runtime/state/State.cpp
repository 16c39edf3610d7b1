#include "runtime/state/State.h"

#include "runtime/support/Error.h"

#include <ATen/ops/aminmax.h>
#include <ATen/ops/zeros.h>

#include <algorithm>

namespace fsdpc {

at::Tensor makeBuffer(const Program &program, const BufferInfo &info, const Device &device) {
  const at::Tensor tensor = at::zeros(info.shape, info.dtype);
  std::ranges::copy(program.valueOf(info), bytesOf(tensor).begin());
  return tensor.to(device.torchDevice());
}

State::State(const Program &program, Device &device, int rank)
    : updates(program.manifest().parameters.size()), device_(device), rank_(rank), mesh_(program.manifest().mesh),
      segments_(program.manifest().segments), parameters_(program.manifest().parameters),
      hasGradients_(segments_.size()), declared_(parameters_, device, mesh_.shards, shardIndex()) {
  for (const Store store : kStores) {
    const auto index = static_cast<size_t>(store);
    int64_t bytes = 0;
    for (size_t segment = 0; segment < segments_.size(); ++segment) {
      offsetsBytes_[index].push_back(bytes);
      bytes += shardBytes(store, segment) * (isWhole(store) ? mesh_.shards : 1);
      bytes = alignedForPart(bytes);
    }
    const bool isCommitted = store == Store::Weights || (store == Store::Rounded && bytes > 0);
    stores_[index] = isCommitted ? device.allocate(bytes) : device.reserve(std::max(bytes, kPartAlignmentBytes));
  }
  words_ = device.allocate(kPartAlignmentBytes);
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

int64_t State::shardBytes(Store store, size_t segment) const {
  if (store == Store::Rounded && !segments_[segment].isRounded)
    return 0;
  return bytesOf(dtypeIn(store, segments_[segment].dtype), segments_[segment].elements / mesh_.shards);
}

std::span<std::byte> State::shard(Store store, size_t segment) const {
  const int64_t start = offsetsBytes_[static_cast<size_t>(store)][segment];
  return memory(store).bytes().subspan(start + (isWhole(store) ? shardIndex() * shardBytes(store, segment) : 0),
                                       shardBytes(store, segment));
}

std::byte *State::resident(Store store, size_t segment) const {
  return shard(store, segment).data() - (shardIndex() * shardBytes(store, segment));
}

void State::setWeightsLent(bool areLent) { mayBeWritten_ |= std::exchange(areWeightsLent_, areLent); }

bool State::hasStaleCopies() const {
  return (mayBeWritten_ || areWeightsLent_) && std::ranges::any_of(segments_, &SegmentInfo::isRounded);
}

void State::roundAll() {
  for (size_t segment = 0; segment < segments_.size(); ++segment) {
    const auto storedIn = [&](Store store) {
      return device_.wrap(isWhole(store) ? resident(store, segment) : shard(store, segment).data(),
                          {segments_[segment].elements / (isWhole(store) ? 1 : mesh_.shards)},
                          dtypeIn(store, segments_[segment].dtype));
    };
    if (segments_[segment].isRounded)
      device_.copyOn(device_.computeStream(), storedIn(Store::Rounded), storedIn(Store::Weights));
  }
  mayBeWritten_ = false;
}

Split State::splitOf(size_t parameter) const {
  const ParameterInfo &info = parameters_[parameter];
  return {info.elements(), segments_[info.segment].elements / mesh_.shards, info.offsetElements};
}

Part State::owned(Store store, size_t parameter) const {
  const ParameterInfo &info = parameters_[parameter];
  const Split split = splitOf(parameter);
  const int64_t first = split.firstIn(shardIndex());
  const int64_t count = split.countIn(shardIndex());
  const int64_t inShard = count > 0 ? split.offsetElements + first - (shardIndex() * split.shardElements) : 0;
  const Dtype dtype = dtypeIn(store, info.dtype);
  return {first, count, shard(store, info.segment).subspan(bytesOf(dtype, inShard), bytesOf(dtype, count))};
}

Part State::held(Store store, size_t parameter) const {
  const ParameterInfo &info = parameters_[parameter];
  mayBeWritten_ |= store == Store::Weights;
  if (!isWhole(store))
    return owned(store, parameter);
  return {
      0,
      info.elements(),
      {resident(store, info.segment) + bytesOf(info.dtype, info.offsetElements), static_cast<size_t>(info.bytes())}};
}

void State::provideGradients(size_t segment) {
  constexpr auto kIndex = static_cast<size_t>(Store::Gradients);
  if (!hasGradients_[segment])
    stores_[kIndex]->commit(offsetsBytes_[kIndex][segment], shardBytes(Store::Gradients, segment));
  hasGradients_[segment] = true;
}

void State::commit(const StepChanges &changes) {
  for (const size_t parameter : changes.updated)
    ++updates[parameter];
  for (const auto &[number, value] : changes.states)
    declared_.makePresent(number, value);
  for (const auto &[group, key, value] : changes.settings)
    settings.set(group, key, value);
}

std::string State::findNonfinite() const {
  const auto extremesOf = [](const at::Tensor &values) {
    const auto [low, high] = at::aminmax(values);
    return std::pair(low.item<double>(), high.item<double>());
  };
  const auto isFinite = [&](const Part &part, Dtype dtype) {
    const Dtype real = c10::toRealValueType(dtype);
    if (part.elements == 0 || !c10::isFloatingType(real))
      return true;
    const auto [low, high] = extremesOf(device_.wrap(part.bytes, real));
    return std::isfinite(low) && std::isfinite(high);
  };
  for (size_t number = 0; number < parameters_.size(); ++number) {
    if (updates[number] > 0 && !isFinite(owned(Store::Weights, number), parameters_[number].dtype))
      return concat("'", parameters_[number].name(), "'");
    for (const auto &[key, state] : declared_.of(number)) {
      const auto &[info, isPresent, value] = declared_[state];
      if (isPresent && (info.onHost ? std::isnan(value) : !isFinite(declared_.partOf(state), info.dtype)))
        return concat(key, " of '", parameters_[number].name(), "'");
    }
  }
  // A buffer may well hold an infinity, as a running minimum does at first.
  for (const auto &[info, tensor] : buffers_)
    if (info.written && info.isSaved() && tensor.is_floating_point() && tensor.numel() > 0 &&
        std::isnan(extremesOf(tensor).first))
      return concat("'", info.name(), "'");
  return "";
}

} // namespace fsdpc
