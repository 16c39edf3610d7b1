#include "runtime/state/DeclaredState.h"

#include "runtime/comm/Agreement.h"
#include "runtime/support/Error.h"

#include <ATen/core/Tensor.h>

namespace fsdpc {
namespace {

std::string describeForm(const StateInfo &info) {
  const Split &split = info.split;
  const std::string place = split.isWhole()
                                ? "whole on each rank"
                                : concat("in shards of ", split.shardElements, " from ", split.offsetElements);
  return concat(nameOf(info.dtype), " ", formatShape(info.shape), info.isNumber ? ", a number, " : ", ",
                info.onHost ? "on the host" : place);
}

/// Neighbours are committed as one, so that small parts share huge pages.
void commitAll(Memory &memory, std::vector<std::span<std::byte>> ranges) {
  constexpr int64_t kLargestGapBytes = 4096;
  std::ranges::sort(ranges, {}, &std::span<std::byte>::data);
  for (auto first = ranges.begin(); first != ranges.end();) {
    auto last = std::adjacent_find(first, ranges.end(), [](std::span<std::byte> a, std::span<std::byte> b) {
      return b.data() - (a.data() + a.size()) > kLargestGapBytes;
    });
    last -= last == ranges.end() ? 1 : 0;
    memory.commit(first->data() - memory.bytes().data(), last->data() + last->size() - first->data());
    first = last + 1;
  }
}

} // namespace

DeclaredState::DeclaredState(const std::vector<ParameterInfo> &parameters, const std::vector<Places> &places,
                             Device &device, Offload &offload, int shards, int shardIndex)
    : parameters_(parameters), places_(places), device_(device), offload_(offload), shards_(shards),
      shardIndex_(shardIndex), numbers_(parameters.size()) {}

size_t DeclaredState::declare(const StateInfo &info) {
  const auto [known, isNew] = numbers_.at(info.parameter).try_emplace(info.key, entries_.size());
  const size_t number = known->second;
  if (isNew) {
    entries_.push_back({info});
    homes_.emplace_back();
  } else if (entries_[number].info != info) {
    throw Error("the program keeps ", describe(number), " as ", describeForm(info), ", but an earlier one as ",
                describeForm(entries_[number].info), "; create a new trainer for this optimizer");
  }
  return number;
}

std::string DeclaredState::describe(size_t number) const {
  const StateInfo &info = entries_[number].info;
  return concat("'", info.key, "' of '", parameters_[info.parameter].name(), "'");
}

void DeclaredState::place(Communicator &communicator, std::span<const size_t> numbers) {
  std::vector<size_t> lacking;
  std::ranges::copy_if(numbers, std::back_inserter(lacking), [&](size_t number) {
    return homes_[number].memory == nullptr && !entries_[number].info.onHost;
  });
  if (lacking.empty())
    return;
  // A key's state is usually needed for all parameters or for none, and so is kept together.
  const auto orderOf = [&](size_t number) {
    const StateInfo &info = entries_[number].info;
    return std::tie(info.key, info.parameter);
  };
  std::ranges::sort(lacking, {}, orderOf);
  lacking.erase(std::ranges::unique(lacking).begin(), lacking.end());

  std::vector<int64_t> usedBytes(shards_);
  std::vector<Placed> homes(lacking.size());
  for (size_t index = 0; index < lacking.size(); ++index) {
    const StateInfo &info = entries_[lacking[index]].info;
    for (int shard = 0; shard < shards_; ++shard) {
      const int64_t bytes = bytesOf(info.dtype, info.split.countIn(shard));
      if (bytes == 0)
        continue;
      if (homes[index].offsetsBytes.empty())
        homes[index].firstShard = shard;
      homes[index].offsetsBytes.resize(shard - homes[index].firstShard + 1, usedBytes[shard]);
      usedBytes[shard] += alignedForPart(bytes);
    }
  }
  std::unique_ptr<Memory> memory;
  runTogether(communicator, "placing the optimizer's state", [&] {
    memory = device_.reserve(std::max(std::ranges::max(usedBytes), kPartAlignmentBytes));
    for (size_t index = 0; index < lacking.size(); ++index) {
      const StateInfo &info = entries_[lacking[index]].info;
      Placed &home = homes[index];
      const int64_t bytes = bytesOf(info.dtype, info.split.countIn(shardIndex_));
      home.own = Home(*memory, bytes > 0 ? home.offsetsBytes[shardIndex_ - home.firstShard] : 0, bytes);
      home.own.moveTo(offload_, places_[parameters_[info.parameter].segment].state, /*keepsContents=*/false);
    }
  });
  communicator.registerMemory(*memories_.emplace_back(std::move(memory)));
  for (size_t index = 0; index < lacking.size(); ++index) {
    homes[index].memory = memories_.back().get();
    homes_[lacking[index]] = std::move(homes[index]);
  }
}

void DeclaredState::provide(Communicator &communicator, std::span<const size_t> numbers) {
  const auto isLacking = [&](size_t number) { return !homes_[number].isProvided && !entries_[number].info.onHost; };
  if (std::ranges::none_of(numbers, isLacking))
    return;
  place(communicator, numbers);
  runTogether(communicator, "allocating the optimizer's state", [&] {
    std::map<Memory *, std::vector<std::span<std::byte>>> ranges;
    for (const size_t number : numbers)
      if (isLacking(number) && partOf(number).elements > 0 && !isOffloaded(number))
        ranges[homes_[number].memory].push_back(partOf(number).bytes);
    for (auto &[memory, parts] : ranges)
      commitAll(*memory, std::move(parts));
  });
  // Only now, so that the ranks still agree on what is lacking after one of them has run out of memory.
  for (const size_t number : numbers)
    homes_[number].isProvided = true;
}

Part DeclaredState::partIn(int shard, size_t number) const {
  const StateInfo &info = entries_[number].info;
  const Placed &home = homes_[number];
  if (home.memory == nullptr)
    throw Error(describe(number), " has no memory on the device");
  const int64_t count = info.split.countIn(shard);
  const int64_t offset = count > 0 ? home.offsetsBytes[shard - home.firstShard] : 0;
  return {info.split.firstIn(shard), count, home.memory->bytes().subspan(offset, bytesOf(info.dtype, count))};
}

Part DeclaredState::partOf(size_t number) const {
  Part part = partIn(shardIndex_, number);
  part.bytes = homes_[number].own.bytes();
  return part;
}

void DeclaredState::move(size_t segment, Space space) {
  for (size_t number = 0; number < entries_.size(); ++number)
    if (Placed &home = homes_[number];
        home.memory != nullptr && parameters_[entries_[number].info.parameter].segment == segment)
      home.own.moveTo(offload_, space, home.isProvided);
}

std::vector<Piece> DeclaredState::piecesOf(size_t number, std::byte *whole) const {
  const StateInfo &info = entries_[number].info;
  std::vector<Piece> pieces;
  for (int shard = 0; shard < (info.split.isWhole() ? 1 : shards_); ++shard)
    if (const Part part = partIn(shard, number); part.elements > 0) {
      std::byte *place = whole != nullptr ? whole + bytesOf(info.dtype, part.firstElement) : nullptr;
      pieces.push_back({shard, isOffloaded(number) ? place : part.bytes.data(), place, std::ssize(part.bytes)});
    }
  return pieces;
}

void DeclaredState::makePresent(size_t number, double value) {
  Entry &entry = entries_[number];
  entry.isPresent = true;
  entry.value = entry.info.onHost ? value : 0;
}

void DeclaredState::clear(size_t number) {
  Entry &entry = entries_[number];
  if (entry.isPresent && !entry.info.onHost && isOffloaded(number))
    forEachPiece(partOf(number).bytes, [&](int64_t /*offset*/, std::span<std::byte> piece) {
      offload_.write(piece, [&](std::byte *host) { std::fill_n(host, piece.size(), std::byte{0}); });
    });
  else if (entry.isPresent && !entry.info.onHost)
    std::ignore = device_.wrap(partOf(number).bytes).zero_();
  entry.isPresent = false;
  entry.value = 0;
}

} // namespace fsdpc
