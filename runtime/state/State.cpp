#include "runtime/state/State.h"

#include "runtime/support/Error.h"

#include <ATen/ops/aminmax.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>

#include <algorithm>
#include <ranges>

namespace fsdpc {

at::Tensor makeBuffer(const Program &program, const BufferInfo &info, const Device &device) {
  const at::Tensor tensor = at::zeros(info.shape, info.dtype);
  std::ranges::copy(program.valueOf(info), bytesOf(tensor).begin());
  return tensor.to(device.torchDevice());
}

int64_t offloadedBytes(const Manifest &manifest, Space space, int shardIndex) {
  const std::vector<Places> &places = manifest.offloading.places;
  const auto ifThere = [&](Space place, Dtype dtype, int64_t elements) {
    return place == space ? alignedToPage(std::max<int64_t>(bytesOf(dtype, elements), 1)) : 0;
  };
  int64_t bytes = manifest.offloading.arenaBytesIn(space);
  for (size_t number = 0; number < places.size(); ++number) {
    const SegmentInfo &segment = manifest.segments[number];
    const int64_t elements = segment.elements / manifest.mesh.shards;
    bytes += ifThere(places[number].weights, segment.dtype, elements) +
             ifThere(places[number].gradient, gradientDtypeOf(segment.dtype), elements);
  }
  for (const StateInfo &state : manifest.states)
    if (!state.onHost)
      bytes += ifThere(places[manifest.parameters[state.parameter].segment].state, state.dtype,
                       state.split.countIn(shardIndex));
  return bytes;
}

State::State(const Program &program, Device &device, int rank, const std::filesystem::path &offloadFolder)
    : updates(program.manifest().parameters.size()), device_(device), rank_(rank), mesh_(program.manifest().mesh),
      segments_(program.manifest().segments), parameters_(program.manifest().parameters),
      offload_(device,
               offloadFolder.empty() ? program.manifest().offloading.folder.value_or("") : offloadFolder.string()),
      places_(program.manifest().offloading.places), hasGradients_(segments_.size()),
      declared_(parameters_, places_, device, offload_, mesh_.shards, shardIndex()) {
  reserveDiskFor(program.manifest());
  // Memory that is allocated as a whole cannot be given back in parts.
  const bool mayMove = program.manifest().offloading.folder || isAnyOffloaded();
  for (const Store store : kStores) {
    const auto index = static_cast<size_t>(store);
    const auto storedBytes = [&](size_t segment) {
      return shardBytes(store, segment) * (isWhole(store) ? mesh_.shards : 1);
    };
    std::vector<int64_t> offsets = {0};
    for (size_t segment = 0; segment < segments_.size(); ++segment)
      offsets.push_back(alignedForPart(offsets.back() + storedBytes(segment)));
    const int64_t bytes = offsets.back();
    const bool isCommitted = (store == Store::Weights && !mayMove) || (store == Store::Rounded && bytes > 0);
    stores_[index] = isCommitted ? device.allocate(bytes) : device.reserve(std::max(bytes, kPartAlignmentBytes));
    for (size_t segment = 0; segment < segments_.size(); ++segment)
      homes_[index].emplace_back(*stores_[index], offsets[segment], storedBytes(segment));
  }
  for (size_t segment = 0; mayMove && segment < segments_.size(); ++segment) {
    homeOf(Store::Gradients, segment).moveTo(offload_, places_[segment].gradient, /*keepsContents=*/false);
    homeOf(Store::Weights, segment).moveTo(offload_, places_[segment].weights, /*keepsContents=*/false);
    homeOf(Store::Weights, segment).commit();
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

void State::reserveDiskFor(const Manifest &manifest) {
  offload_.reserveDisk(offloadedBytes(manifest, Space::Disk, shardIndex()));
}

bool State::isArrangedFor(const Manifest &manifest) const {
  return manifest.offloading.places == places_ &&
         std::ranges::all_of(std::array{Space::Host, Space::Disk}, [&](Space space) {
           return std::ssize(offload_.arenaIn(space)) == manifest.offloading.arenaBytesIn(space);
         });
}

void State::checkMovable(const Manifest &manifest) const {
  for (size_t segment = 0; areWeightsLent_ && segment < segments_.size(); ++segment)
    if (manifest.offloading.places[segment].weights != places_[segment].weights)
      throw Error(
          "the new plan moves the weights of '", segments_[segment].name,
          "', but views of the shards are alive; drop what sharded_state_dict returned, and call it again later");
}

void State::arrangeFor(const Manifest &manifest) {
  ++arrangement_;
  reserveDiskFor(manifest);
  for (const Space space : {Space::Host, Space::Disk})
    offload_.resizeArena(space, 0);
  // What leaves the device goes first, and makes room for what comes.
  for (const bool isLeaving : {true, false}) {
    const auto isDue = [&](Space from, Space to) { return from != to && (to != Space::Device) == isLeaving; };
    for (size_t segment = 0; segment < segments_.size(); ++segment) {
      const Places &wanted = manifest.offloading.places[segment];
      Places &present = places_[segment];
      if (isDue(present.weights, wanted.weights)) {
        homeOf(Store::Weights, segment).moveTo(offload_, wanted.weights, /*keepsContents=*/true);
        present.weights = wanted.weights;
      }
      if (isDue(present.gradient, wanted.gradient)) {
        homeOf(Store::Gradients, segment).moveTo(offload_, wanted.gradient, /*keepsContents=*/false);
        present.gradient = wanted.gradient;
        hasGradients_[segment] = false;
      }
      if (isDue(present.state, wanted.state)) {
        declared_.move(segment, wanted.state);
        present.state = wanted.state;
      }
      present.updatesOnHost = wanted.updatesOnHost;
    }
  }
  for (const Space space : {Space::Host, Space::Disk})
    offload_.resizeArena(space, manifest.offloading.arenaBytesIn(space));
}

int64_t State::shardBytes(Store store, size_t segment) const {
  if (store == Store::Rounded && !segments_[segment].isRounded)
    return 0;
  return bytesOf(dtypeIn(store, segments_[segment].dtype), segments_[segment].elements / mesh_.shards);
}

std::span<std::byte> State::shard(Store store, size_t segment) const {
  const int64_t bytes = shardBytes(store, segment);
  return homes_[static_cast<size_t>(store)][segment].bytes().subspan(isWhole(store) ? shardIndex() * bytes : 0, bytes);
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

ProcessGroup State::groupOver(int64_t axes) const {
  ProcessGroup group{rank_, 1, 1};
  for (const Axis axis : kAxes | std::views::reverse) {
    const int size = mesh_.sizeOf(axis);
    const int stride = mesh_.strideOf(axis);
    if ((axes & bitOf(axis)) == 0 || size == 1)
      continue;
    if (group.size == 1) {
      group.stride = stride;
    } else if (group.runSize > group.size && stride != group.stride * group.size) {
      group.runSize = group.size;
      group.runStride = stride;
    }
    group.first -= rank_ / stride % size * stride;
    group.size *= size;
  }
  return group;
}

Split State::splitOf(size_t parameter) const {
  const ParameterInfo &info = parameters_[parameter];
  const SegmentInfo &segment = segments_[info.segment];
  Split split{info.elements(), segment.elements / mesh_.shards, info.offsetElements};
  if (segment.slabAxis) {
    split.slabs = mesh_.sizeOf(*segment.slabAxis);
    split.slabStride = mesh_.strideOf(*segment.slabAxis);
    split.slabElements = (info.shape[0] + split.slabs - 1) / split.slabs * (info.elements() / info.shape[0]);
  }
  return split;
}

Part State::owned(Store store, size_t parameter) const {
  const ParameterInfo &info = parameters_[parameter];
  const Split split = splitOf(parameter);
  const int64_t first = split.firstIn(shardIndex());
  const int64_t count = split.countIn(shardIndex());
  const int64_t inSlab = split.slabElements > 0 ? first % split.slabElements : first;
  const int64_t inShard = count > 0 ? (split.offsetElements + inSlab) % split.shardElements : 0;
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
  if (!hasGradients_[segment])
    homeOf(Store::Gradients, segment).commit();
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
    const auto areFinite = [&](const at::Tensor &values) {
      const auto [low, high] = extremesOf(values);
      return std::isfinite(low) && std::isfinite(high);
    };
    if (offload_.spaceOf(part.bytes.data()) == Space::Device)
      return areFinite(device_.wrap(part.bytes, real));
    bool isAllFinite = true;
    forEachPiece(part.bytes, [&](int64_t /*offset*/, std::span<const std::byte> piece) {
      const at::Tensor values = at::empty({std::ssize(piece) / bytesOf(real)}, real);
      offload_.read(piece, bytesOf(values).data());
      isAllFinite &= areFinite(values);
    });
    return isAllFinite;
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
