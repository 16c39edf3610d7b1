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
    : device_(device), rank_(rank), mesh_(program.manifest().mesh), segments_(program.manifest().segments),
      parameters_(program.manifest().parameters), hasGradients_(segments_.size()), provided_(parameters_.size()),
      records_(parameters_.size()) {
  constexpr int64_t kAlignmentBytes = 64;
  for (const Store store : kStores) {
    const auto index = static_cast<size_t>(store);
    int64_t bytes = 0;
    for (size_t segment = 0; segment < segments_.size(); ++segment) {
      offsetsBytes_[index].push_back(bytes);
      bytes += shardBytes(store, segment) * (isWhole(store) ? mesh_.shards : 1);
      bytes = (bytes + kAlignmentBytes - 1) / kAlignmentBytes * kAlignmentBytes;
    }
    const bool isCommitted = store == Store::Weights || (store == Store::Rounded && bytes > 0);
    stores_[index] = isCommitted ? device.allocate(bytes) : device.reserve(std::max(bytes, kAlignmentBytes));
  }
  words_ = device.allocate(kAlignmentBytes);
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

void State::round(Stream &stream, size_t segment) const {
  const auto storedIn = [&](Store store) {
    return device_.wrap(isWhole(store) ? resident(store, segment) : shard(store, segment).data(),
                        {segments_[segment].elements / (isWhole(store) ? 1 : mesh_.shards)},
                        dtypeIn(store, segments_[segment].dtype));
  };
  if (segments_[segment].isRounded)
    device_.copyOn(stream, storedIn(Store::Rounded), storedIn(Store::Weights));
}

void State::roundAll() {
  for (size_t segment = 0; segment < segments_.size(); ++segment)
    round(device_.computeStream(), segment);
  mayBeWritten_ = false;
}

Part State::partIn(int shardNumber, Store store, size_t parameter) const {
  const ParameterInfo &info = parameters_[parameter];
  const int64_t shardElements = segments_[info.segment].elements / mesh_.shards;
  // Where the shard starts, counted from the parameter's first element.
  const int64_t start = (shardNumber * shardElements) - info.offsetElements;
  const int64_t first = std::clamp<int64_t>(start, 0, info.elements());
  const int64_t count = std::clamp<int64_t>(start + shardElements, 0, info.elements()) - first;
  const Dtype dtype = dtypeIn(store, info.dtype);
  return {first, count,
          shard(store, info.segment).subspan(count > 0 ? bytesOf(dtype, first - start) : 0, bytesOf(dtype, count))};
}

std::vector<Piece> State::piecesOf(Store store, size_t parameter, std::byte *whole) const {
  const Dtype dtype = dtypeIn(store, parameters_[parameter].dtype);
  std::vector<Piece> pieces;
  for (int shardNumber = 0; shardNumber < mesh_.shards; ++shardNumber)
    if (const Part part = partIn(shardNumber, store, parameter); part.elements > 0)
      pieces.push_back({shardNumber, part.bytes.data(),
                        whole != nullptr ? whole + bytesOf(dtype, part.firstElement) : nullptr,
                        std::ssize(part.bytes)});
  return pieces;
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

void State::commit(Store store, const std::vector<std::span<std::byte>> &ranges) {
  // Neighbours are committed as one, so that small parameters share huge pages.
  constexpr int64_t kLargestGapBytes = 4096;
  Memory &memory = *stores_[static_cast<size_t>(store)];
  for (auto first = ranges.begin(); first != ranges.end();) {
    auto last = std::adjacent_find(first, ranges.end(), [](std::span<std::byte> a, std::span<std::byte> b) {
      return b.data() - (a.data() + a.size()) > kLargestGapBytes;
    });
    last -= last == ranges.end() ? 1 : 0;
    memory.commit(first->data() - memory.bytes().data(), last->data() + last->size() - first->data());
    first = last + 1;
  }
}

void State::provideGradients(size_t segment) {
  if (!hasGradients_[segment])
    commit(Store::Gradients, {shard(Store::Gradients, segment)});
  hasGradients_[segment] = true;
}

void State::provideOptimizerState(const std::function<std::set<Store>(size_t)> &storesOf) {
  std::map<Store, std::vector<size_t>> lacking;
  for (size_t parameter = 0; parameter < parameters_.size(); ++parameter)
    for (const Store store : storesOf(parameter))
      if (!provided_[parameter].contains(store) && owned(store, parameter).elements > 0)
        lacking[store].push_back(parameter);
  for (const auto &[store, numbers] : lacking) {
    std::vector<std::span<std::byte>> ranges;
    for (const size_t parameter : numbers)
      ranges.push_back(owned(store, parameter).bytes);
    std::ranges::sort(ranges, {}, &std::span<std::byte>::data);
    commit(store, ranges);
    for (const size_t parameter : numbers)
      provided_[parameter].insert(store);
  }
}

void State::setRecord(size_t parameter, OptimizerRecord record) {
  for (const Store store : record.stores) {
    if (!provided_[parameter].contains(store))
      commit(store, {owned(store, parameter).bytes});
    provided_[parameter].insert(store);
  }
  for (const Store store : records_[parameter].stores)
    if (!record.stores.contains(store))
      std::ignore = device_.wrap(owned(store, parameter).bytes).zero_();
  records_[parameter] = std::move(record);
}

std::string State::findNonfinite() const {
  const auto extremesOf = [](const at::Tensor &values) {
    const auto [low, high] = at::aminmax(values);
    return std::pair(low.item<double>(), high.item<double>());
  };
  for (size_t number = 0; number < parameters_.size(); ++number) {
    for (const Store store : records_[number].steps > 0 ? records_[number].withWeights() : std::set<Store>()) {
      const Part part = owned(store, number);
      if (part.elements == 0)
        continue;
      const auto [low, high] = extremesOf(device_.wrap(part.bytes, dtypeIn(store, parameters_[number].dtype)));
      if (!std::isfinite(low) || !std::isfinite(high))
        return concat(store == Store::Weights ? "" : concat(nameOf(store), " of "), "'", parameters_[number].name(),
                      "'");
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
