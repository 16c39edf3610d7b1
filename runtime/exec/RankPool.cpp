#include "runtime/exec/RankPool.h"

#include "runtime/exec/BufferBackup.h"

#include <algorithm>
#include <set>

namespace fsdpc {
namespace {

using Numbers = std::vector<int64_t>;

std::vector<Numbers> exchangeNumbers(Communicator &communicator, const Numbers &own) {
  std::vector<Numbers> all;
  for (const std::string &bytes :
       communicator.exchange({reinterpret_cast<const char *>(own.data()), std::span(own).size_bytes()})) {
    all.emplace_back(bytes.size() / sizeof(int64_t));
    std::ranges::copy(bytes, reinterpret_cast<char *>(all.back().data()));
  }
  return all;
}

std::vector<std::span<std::byte>> lentBuffersOf(const State &state) {
  std::vector<std::span<std::byte>> lent;
  for (const auto &[info, tensor] : state.buffers())
    if (info.written && state.mesh().poolSize() > 1)
      lent.emplace_back(static_cast<std::byte *>(tensor.data_ptr()), tensor.nbytes());
  return lent;
}

} // namespace

RankPool::Turns RankPool::takeTurns(int64_t count, int64_t maximum, std::span<const BoundBatch> bound) const {
  const ProcessGroup pool = state_.groupOver(kPoolAxes);
  // A rank tells its count and, if they are all equal, the dimensions of its micro-batches.
  Numbers own = {count, 0};
  if (!bound.empty() &&
      std::ranges::all_of(bound, [&](const BoundBatch &each) { return each.dims == bound[0].dims; })) {
    own[1] = 1;
    own.insert(own.end(), bound[0].dims.begin(), bound[0].dims.end());
  }
  const std::vector<Numbers> all = pool.size > 1 ? exchangeNumbers(communicator_, own) : std::vector<Numbers>(1, own);
  const std::span members = std::span(all).subspan(pool.size > 1 ? pool.first : 0, pool.size);

  Turns turns;
  for (int64_t number = 0; number < maximum; ++number)
    for (int index = 0; index < pool.size; ++index)
      if (number < members[index][0])
        turns.own.push_back(pool.member(index) == state_.rank() ? std::optional(number) : std::nullopt);
  turns.taken = std::ssize(turns.own);
  for (size_t first = 0; first < all.size(); first += pool.size) {
    int64_t ofPool = 0;
    for (const Numbers &member : std::span(all).subspan(first, pool.size))
      ofPool += member[0];
    maximum = std::max(maximum, ofPool);
  }
  turns.own.resize(maximum);

  std::set<Numbers> forms;
  for (const Numbers &member : members)
    if (member[0] > 0)
      forms.emplace(member.begin() + 1, member.end());
  if (turns.taken == maximum && forms.size() == 1 && forms.begin()->front() == 1)
    turns.dims.emplace(forms.begin()->begin() + 1, forms.begin()->end());
  return turns;
}

std::optional<RankPool::Work> RankPool::share(std::optional<Work> own, const Memory *memory) const {
  const ProcessGroup pool = state_.groupOver(kPoolAxes);
  if (pool.size == 1)
    return own;
  // The offer is the seed, the number of dimensions, those, and each tensor's bytes.
  Numbers offer;
  if (own) {
    offer = {static_cast<int64_t>(own->seed), std::ssize(own->batch.dims)};
    offer.insert(offer.end(), own->batch.dims.begin(), own->batch.dims.end());
    for (const std::span<std::byte> tensor : own->batch.inputs)
      offer.push_back(std::ssize(tensor));
  }
  const std::vector<Numbers> offers = exchangeNumbers(communicator_, offer);

  Device &device = state_.device();
  std::optional<Work> shared;
  std::vector<Piece> pieces;
  for (int index = 0; index < pool.size; ++index) {
    const std::span numbers(offers[pool.member(index)]);
    if (numbers.empty())
      continue;
    const std::span dims = numbers.subspan(2, numbers[1]);
    shared = {{{}, {dims.begin(), dims.end()}}, static_cast<uint64_t>(numbers[0])};
    int64_t end = 0;
    for (const int64_t bytes : numbers.subspan(2 + dims.size())) {
      const std::span place = memory->bytes().subspan(std::exchange(end, alignedForPart(end + bytes)), bytes);
      if (own && bytes > 0)
        device.upload(device.computeStream(), place.data(), own->batch.inputs[shared->batch.inputs.size()]);
      shared->batch.inputs.push_back(place);
    }
    pieces.push_back({index, memory->bytes().data(), memory->bytes().data(), end});
  }
  Stream &stream = device.stream(FSDPC_STREAM_GATHER);
  stream.wait(device.computeStream().record());
  communicator_.shuffle(stream, pool, std::move(pieces));
  device.computeStream().wait(stream.record());
  return shared;
}

void RankPool::runWithBuffers(std::optional<Work> own, const Memory *memory,
                              const std::function<void(const Work *)> &run) const {
  const std::vector<std::span<std::byte>> buffers = lentBuffersOf(state_);
  const bool isOwner = own.has_value();
  if (isOwner)
    own->batch.inputs.insert(own->batch.inputs.end(), buffers.begin(), buffers.end());
  std::optional<Work> work = share(std::move(own), memory);
  Device &device = state_.device();
  std::optional<BufferBackup> backup;
  if (work && !buffers.empty()) {
    const size_t first = work->batch.inputs.size() - buffers.size();
    if (!isOwner)
      device.runProgram([&] { backup.emplace(state_); });
    for (size_t number = 0; !isOwner && number < buffers.size(); ++number)
      device.upload(device.computeStream(), buffers[number].data(), work->batch.inputs[first + number]);
    work->batch.inputs.resize(first);
  }
  run(work ? &*work : nullptr);
  if (backup)
    backup->restore();
}

int64_t RankPool::bytesFor(const Program &program) const {
  const Manifest &manifest = program.manifest();
  int64_t inputs = 0;
  for (const InputInfo &input : manifest.inputs) {
    int64_t elements = 1;
    for (const Size size : input.sizes)
      elements *= manifest.rangeOf(size).high;
    inputs += alignedForPart(bytesOf(input.dtype, elements));
  }
  for (const std::span<std::byte> buffer : lentBuffersOf(state_))
    inputs += alignedForPart(std::ssize(buffer));
  // A module's backward shares the gradients of the outputs.
  int64_t outputs = 0;
  for (const FunctionInfo &function : manifest.functions)
    for (const ValueInfo &result : function.results)
      outputs += result.name.empty() ? 0 : alignedForPart(result.bytes);
  return std::max({inputs, outputs, kPartAlignmentBytes});
}

} // namespace fsdpc
