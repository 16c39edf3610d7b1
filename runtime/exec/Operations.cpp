// What an `Executor` does for the functions of fsdpc/program_abi.h.

#include "runtime/exec/CallSite.h"
#include "runtime/exec/Executor.h"
#include "runtime/support/Error.h"

#include <ATen/ops/from_blob.h>

namespace fsdpc {

template <typename Work>
void Executor::timed(fsdpc_stream kind, std::string_view name, std::string_view origin, Work work) {
  if (profile_ != nullptr)
    profile_->time(kind, std::string(name), std::string(origin), work);
  else
    work();
}

template <typename Work> void Executor::compute(Work work) noexcept {
  if (isIdle_ || failure_)
    return;
  communicate(work);
  if (failure_ && updatesEarly_)
    communicate([&] { early_.noteFailure(); });
}

template <typename Work> void Executor::launch(Work work) noexcept {
  compute([&] {
    device_.computeStream().run([this, work = std::move(work)] {
      try {
        work();
      } catch (...) {
        // In a replay on the CPU, this is all that learns of it in time.
        if (updatesEarly_)
          early_.noteFailure();
        throw;
      }
    });
  });
}

template <typename Work> void Executor::communicate(Work work) noexcept {
  try {
    work();
  } catch (...) {
    failure_ = std::current_exception();
  }
}

template <typename Issue> int64_t Executor::start(fsdpc_stream kind, const char *name, Issue issue) noexcept {
  Stream &stream = device_.stream(kind);
  communicate([&] {
    if (kind != FSDPC_STREAM_COMPUTE)
      stream.wait(device_.computeStream().record());
    timed(kind, name, "", [&] { issue(stream); });
  });
  Event &ticket = tickets_.emplace_back(Event(), name).first;
  if (kind != FSDPC_STREAM_COMPUTE)
    communicate([&] { ticket = stream.record(); });
  return std::ssize(tickets_) - 1;
}

std::vector<Transfer> Executor::transfersOf(Store store, std::span<const int64_t> segments, void *const *wholes) const {
  std::vector<Transfer> transfers;
  transfers.reserve(segments.size());
  for (const int64_t segment : segments) {
    const std::span<std::byte> shard = state_.shard(store, segment);
    transfers.push_back({shard.data(), wholes != nullptr ? static_cast<std::byte *>(*wholes++) : nullptr,
                         std::ssize(shard), dtypeIn(store, state_.segments()[segment].dtype)});
  }
  return transfers;
}

void *Executor::resident(int64_t segment, int64_t elementBytes) const {
  const bool isRounded = elementBytes != bytesOf(state_.segments()[segment].dtype);
  return state_.resident(isRounded ? Store::Rounded : Store::Weights, segment);
}

void *Executor::readPart(int64_t parameter, int64_t slot) const {
  if (slot >= 0)
    return state_.declared().partOf(optimizer_.states()[slot]).bytes.data();
  if (slot == FSDPC_SLOT_GRADIENT)
    return state_.owned(Store::Gradients, parameter).bytes.data();
  return state_.owned(slot == FSDPC_SLOT_ROUNDED ? Store::Rounded : Store::Weights, parameter).bytes.data();
}

bool Executor::applies(int64_t application, int64_t rank) const {
  return optimizer_.applies(application) && (rank < 0 || rank == state_.rank());
}

const int64_t *Executor::bindPart(const Split &split) {
  const int64_t first = split.firstIn(state_.shardIndex());
  const int64_t count = split.countIn(state_.shardIndex());
  sizes_ = &batchSizes_;
  if (count == 0)
    return nullptr;
  const auto [entry, isNew] = partSizes_.try_emplace({first, count});
  if (isNew)
    entry->second = {program_->evaluateSizes(dims_, first, count), ++lastSizesVersion_};
  sizes_ = &entry->second;
  return sizes_->values.data();
}

void Executor::writeBuffer(int64_t buffer, const void *value) {
  launch([this, value, target = buffers_[buffer]] {
    target.copy_(device_.wrap(value, target.sizes(), target.scalar_type()));
  });
}

void Executor::writeCounts(const double *counts) {
  launch([=, this] { counts_.copy_(device_.wrap(counts, counts_.sizes(), Dtype::Double)); });
}

void Executor::call(int64_t site, void *const *tensors) {
  CallSite &callee = sites_[site];
  compute([&] {
    const auto operands = callee.bind(tensors, sizes_->values, sizes_->version);
    timed(FSDPC_STREAM_COMPUTE, callee.name(), callee.origin(),
          [&] { launch([&callee, operands] { callee.run(*operands); }); });
  });
}

void Executor::allowUpdates(int64_t tally) {
  if (!updatesEarly_)
    return;
  ++counters_.allReduces;
  communicate([&] { early_.begin(totals_[tally][1]); });
}

int64_t Executor::allGather(fsdpc_stream stream, std::span<const int64_t> entries, void *const *wholes) {
  ++counters_.allGathers;
  const auto elementsOf = [&](size_t entry) { return state_.segments()[entries[2 * entry]].elements; };
  for (size_t entry = 0; entry < entries.size() / 2; ++entry)
    reshard(
        {static_cast<std::byte *>(wholes[entry]), static_cast<size_t>(elementsOf(entry) * entries[(2 * entry) + 1])});
  return start(stream, "all-gather", [&](Stream &on) {
    std::vector<Transfer> bucket;
    for (size_t entry = 0; entry < entries.size() / 2; ++entry) {
      const SegmentInfo &segment = state_.segments()[entries[2 * entry]];
      const bool rounds = entries[(2 * entry) + 1] != bytesOf(segment.dtype);
      const Store store = rounds && segment.isRounded ? Store::Rounded : Store::Weights;
      Transfer transfer = transfersOf(store, entries.subspan(2 * entry, 1), wholes + entry).front();
      if (rounds && !segment.isRounded) {
        const int64_t elements = transfer.shardBytes / bytesOf(transfer.dtype);
        const at::Tensor shard = device_.wrap(transfer.shard, {elements}, transfer.dtype);
        const int64_t bytes = bytesOf(Dtype::BFloat16, elements);
        transfer = {transfer.whole + (state_.shardIndex() * bytes), transfer.whole, bytes, Dtype::BFloat16};
        device_.copyOn(on, device_.wrap(transfer.shard, {elements}, transfer.dtype), shard);
      }
      bucket.push_back(transfer);
    }
    communicator_.allGather(on, state_.replica(), std::move(bucket));
  });
}

int64_t Executor::allGatherOnce(fsdpc_stream stream, std::span<const int64_t> entries, void *const *wholes) {
  if (!accumulates_)
    return allGather(stream, entries, wholes);
  tickets_.emplace_back(Event(), "all-gather");
  return std::ssize(tickets_) - 1;
}

void Executor::reshard(std::span<std::byte> whole) {
  communicate([&] { device_.poison(whole); });
}

int64_t Executor::allGatherResident(fsdpc_stream stream, std::span<const int64_t> segments) {
  std::vector<void *> wholes(segments.size());
  std::ranges::transform(segments, wholes.begin(),
                         [&](int64_t segment) { return state_.resident(Store::Weights, segment); });
  ++counters_.allGathers;
  return start(stream, "all-gather", [&](Stream &on) {
    communicator_.allGather(on, state_.replica(), transfersOf(Store::Weights, segments, wholes.data()));
    for (const int64_t segment : segments)
      state_.round(on, segment);
  });
}

int64_t Executor::broadcast(fsdpc_stream stream, const char *name, Team team,
                            const std::function<std::vector<Piece>()> &pieces) {
  return start(stream, name, [&](Stream &on) {
    if (std::vector<Piece> bucket = pieces(); !bucket.empty()) {
      ++counters_.allGathers;
      communicator_.broadcast(on, team, std::move(bucket));
    }
  });
}

std::vector<DealtTensor> Executor::dealtTensors(std::span<const int64_t> entries, void *const *tensors) const {
  std::vector<DealtTensor> dealt;
  for (; !entries.empty(); entries = entries.subspan(kNumbersPerDealtTensor), tensors += 2)
    if (optimizer_.applies(entries[0]))
      dealt.push_back({static_cast<int>(entries[1]),
                       entries[2],
                       {entries[3], entries[4], entries[5]},
                       static_cast<std::byte *>(tensors[0]),
                       static_cast<std::byte *>(tensors[1])});
  return dealt;
}

int64_t Executor::gather(fsdpc_stream stream, std::span<const int64_t> entries, void *const *tensors) {
  return broadcast(stream, "gather for the update", state_.replica(),
                   [&] { return piecesToGather(dealtTensors(entries, tensors), state_.mesh(), state_.rank()); });
}

int64_t Executor::scatter(fsdpc_stream stream, std::span<const int64_t> entries, void *const *tensors) {
  return broadcast(stream, "scatter of the update", everyone(),
                   [&] { return piecesToScatter(dealtTensors(entries, tensors), state_.mesh(), state_.rank()); });
}

bool Executor::gathersToCaller(size_t state) const {
  return device_.isHost() && state_.mesh().shards > 1 && !state_.declared()[state].info.split.isWhole();
}

int64_t Executor::stateGather(fsdpc_stream stream, std::span<const int64_t> entries, void *const *wholes) {
  return broadcast(stream, "gather of state", state_.replica(), [&] {
    std::vector<Piece> pieces;
    for (size_t entry = 0; entry < entries.size(); ++entry) {
      const size_t state = optimizer_.states()[entries[entry]];
      if (!state_.declared()[state].isPresent)
        continue;
      std::byte *whole = gathersToCaller(state) ? (*places_)(state) : static_cast<std::byte *>(wholes[entry]);
      std::ranges::copy(state_.declared().piecesOf(state, whole), std::back_inserter(pieces));
    }
    return pieces;
  });
}

at::Tensor Executor::gradientsAt(const void *whole, int64_t segment) const {
  const SegmentInfo &info = state_.segments()[segment];
  return device_.wrap(whole, {info.elements}, gradientDtypeOf(info.dtype));
}

void Executor::zeroIfIdle(std::span<const int64_t> segments, void *const *wholes) {
  for (size_t index = 0; isIdle_ && index < segments.size(); ++index)
    communicate(
        [&] { device_.computeStream().run([whole = gradientsAt(wholes[index], segments[index])] { whole.zero_(); }); });
}

int64_t Executor::reduceScatter(fsdpc_stream stream, bool acrossReplicas, std::span<const int64_t> segments,
                                void *const *wholes) {
  zeroIfIdle(segments, wholes);
  return reduce(stream, acrossReplicas, segments, wholes, accumulates_);
}

int64_t Executor::reduceScatterOnce(fsdpc_stream stream, bool acrossReplicas, std::span<const int64_t> segments,
                                    void *const *wholes) {
  zeroIfIdle(segments, wholes);
  if (!accumulates_ && isLast_)
    return reduce(stream, acrossReplicas, segments, wholes, /*adds=*/false);
  const int64_t ticket = start(stream, "adding up gradients", [&](Stream &on) {
    for (size_t index = 0; index < segments.size(); ++index) {
      const at::Tensor latest = gradientsAt(wholes[index], segments[index]);
      const at::Tensor sum = gradientsAt(wholes[segments.size() + index], segments[index]);
      accumulates_ ? device_.addOn(on, sum, latest) : device_.copyOn(on, sum, latest);
    }
  });
  return isLast_ ? reduce(stream, acrossReplicas, segments, wholes + segments.size(), /*adds=*/false) : ticket;
}

int64_t Executor::reduce(fsdpc_stream stream, bool acrossReplicas, std::span<const int64_t> segments,
                         void *const *wholes, bool adds) {
  for (size_t index = 0; !adds && !updatesEarly_ && index < segments.size(); ++index)
    communicate([&] { device_.poison(state_.shard(Store::Gradients, segments[index])); });
  // Where nothing is sharded, this only adds the micro-batch to the rank's own gradients.
  counters_.reduceScatters += state_.mesh().resident && state_.mesh().shards == 1 ? 0 : 1;
  const int64_t ticket = start(stream, updatesEarly_ ? "reduce-scatter and update" : "reduce-scatter", [&](Stream &on) {
    if (updatesEarly_)
      early_.reduceAndApply(on, segments, transfersOf(Store::Gradients, segments, wholes));
    else
      communicator_.reduceScatter(on, state_.replica(), transfersOf(Store::Gradients, segments, wholes), adds);
  });
  if (!acrossReplicas || !isLast_)
    return ticket;
  ++counters_.allReduces;
  return start(stream, "all-reduce of replicas", [&](Stream &on) {
    communicator_.allReduceInPlace(on, state_.twins(), transfersOf(Store::Gradients, segments, nullptr));
  });
}

int64_t Executor::allReduce(fsdpc_stream stream, bool inReplica, Reduction reduction, std::span<const double> values,
                            double *results) {
  ++counters_.allReduces;
  const Team team = inReplica ? state_.replica() : everyone();
  return start(stream, "all-reduce",
               [&](Stream &on) { communicator_.allReduce(on, team, reduction, values, results); });
}

void Executor::wait(int64_t ticket) {
  const auto hold = [&] { device_.computeStream().wait(tickets_[ticket].first); };
  communicate([&] {
    if (profile_ != nullptr && tickets_[ticket].first.stream != nullptr)
      profile_->time(FSDPC_STREAM_COMPUTE, concat("waiting for: ", tickets_[ticket].second), "", hold);
    else
      hold();
  });
}

void Executor::tally(int64_t number, const double *sum, const double *count) {
  launch([=, this] {
    totals_[number][0].add_(device_.wrap(sum, {}, Dtype::Double));
    totals_[number][1].add_(device_.wrap(count, {}, Dtype::Double));
  });
}

void Executor::totals(double *out) {
  launch([=, this] { device_.wrap(out, totals_.sizes(), Dtype::Double).copy_(totals_); });
}

void Executor::gradientSquares(std::span<const int64_t> segments, const double *scale, double *squares) {
  compute([&] {
    timed(FSDPC_STREAM_COMPUTE, "gradient norm", "", [&] { optimizer().gradientSquares(segments, scale, squares); });
  });
}

void Executor::optimizerStep(std::span<const int64_t> segments, const double *scale, const double *skip,
                             double *squares) {
  compute([&] {
    if (updatesEarly_)
      early_.finish(squares);
    else
      timed(FSDPC_STREAM_COMPUTE, "update", "", [&] { optimizer().step(segments, scale, skip, squares); });
  });
}

void Executor::report(int64_t number, const double *value) {
  launch([=, this] { reports_[number].copy_(device_.wrap(value, {}, Dtype::Double)); });
}

void Executor::emit(int64_t parameter, int64_t slot, const void *value) {
  compute([&] {
    if (slot == FSDPC_SLOT_WEIGHTS) {
      const ParameterInfo &info = manifest().parameters[parameter];
      (*sink_)(info, bytesOf(device_.wrap(value, info.shape, info.dtype).cpu()));
      return;
    }
    const size_t state = optimizer_.states()[slot];
    const StateInfo &info = state_.declared()[state].info;
    if (!state_.declared()[state].isPresent || gathersToCaller(state))
      return;
    if (std::byte *place = (*places_)(state))
      at::from_blob(place, info.shape, info.dtype).copy_(device_.wrap(value, info.shape, info.dtype));
  });
}

} // namespace fsdpc
