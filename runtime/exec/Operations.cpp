// What an `Executor` does for the functions of fsdpc/program_abi.h.

#include "runtime/exec/CallSite.h"
#include "runtime/exec/Executor.h"
#include "runtime/support/Error.h"

#include <ATen/ops/from_blob.h>

#include <c10/util/ScopeExit.h>

#include <cstring>

namespace fsdpc {
namespace {

Store storeOf(int64_t slot) {
  if (slot == FSDPC_SLOT_GRADIENT)
    return Store::Gradients;
  return slot == FSDPC_SLOT_ROUNDED ? Store::Rounded : Store::Weights;
}

/// A bucket as communicators take it. `shard` and `whole` say which of a pair's tensors is which.
std::vector<Transfer> transfersOf(std::span<const Move> bucket, FlatTensor Move::*shard, FlatTensor Move::*whole) {
  std::vector<Transfer> transfers;
  transfers.reserve(bucket.size());
  for (const Move &move : bucket)
    transfers.push_back(
        {(move.*shard).bytes.data(), (move.*whole).bytes.data(), std::ssize((move.*shard).bytes), (move.*shard).dtype});
  return transfers;
}

bool liesIn(std::span<const std::byte> part, std::span<const std::byte> whole) {
  return std::less_equal()(whole.data(), part.data()) && std::less()(part.data(), whole.data() + whole.size());
}

} // namespace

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
  if (failure_)
    communicate([&] { early_.noteFailure(); });
}

template <typename Work> void Executor::launch(Work work) noexcept {
  compute([&] {
    device_.computeStream().run([this, work = std::move(work)] {
      try {
        work();
      } catch (...) {
        // In a replay on the CPU, this is all that learns of it in time.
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

void *Executor::resident(int64_t segment, int64_t slot) const { return state_.resident(storeOf(slot), segment); }

void *Executor::readShard(int64_t segment, int64_t slot) const { return state_.shard(storeOf(slot), segment).data(); }

std::span<std::byte> Executor::readPart(int64_t parameter, int64_t slot) const {
  if (slot >= 0)
    return state_.declared().partOf(optimizer_.states()[slot]).bytes;
  return state_.owned(storeOf(slot), parameter).bytes;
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
    entry->second = {program_->evaluateSizes(dims_, rank(), first, count), ++lastSizesVersion_};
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
  const auto restore = c10::make_scope_exit([this, wasIdle = isIdle_] { isIdle_ = wasIdle; });
  isIdle_ &= !manifest().sites[site].servesOthers;
  compute([&] {
    if (callee.binds())
      return timed(FSDPC_STREAM_COMPUTE, callee.name(), callee.origin(), [&] { bindDims(callee, tensors); });
    const auto operands = callee.bind(tensors, sizes_->values, sizes_->version);
    timed(FSDPC_STREAM_COMPUTE, callee.name(), callee.origin(),
          [&] { launch([&callee, operands] { callee.run(*operands); }); });
  });
}

void Executor::bindDims(CallSite &callee, void *const *tensors) {
  auto operands = callee.bind(tensors, batchSizes_.values, batchSizes_.version);
  const auto yielded = std::make_shared<std::vector<at::Tensor>>();
  launch([&callee, operands, yielded] { *yielded = callee.runAllocating(*operands); });
  device_.computeStream().drain();
  if (failure_)
    return;
  std::vector<int64_t> dims = dims_;
  callee.measure(*operands, *yielded, dims);
  setDims(dims);
  operands = callee.bind(tensors, batchSizes_.values, batchSizes_.version);
  launch([&callee, operands, yielded] { callee.place(*operands, *yielded); });
}

void Executor::allowUpdates(int64_t accumulator) {
  ++counters_.allReduces;
  communicate([&] { early_.begin(totals_[accumulator][1]); });
}

void Executor::appliedSquares(double *squares) {
  compute([&] { early_.finish(squares); });
}

int64_t Executor::allGather(fsdpc_stream stream, ProcessGroup group, std::span<const Move> bucket) {
  ++counters_.allGathers;
  return start(stream, "all-gather", [&](Stream &on) {
    communicator_.allGather(on, group, transfersOf(bucket, &Move::source, &Move::target));
  });
}

bool Executor::reducesInline(fsdpc_stream stream) {
  if (!device_.isHost() || communicator_.size() > 1 || state_.isAnyOffloaded())
    return false;
  communicate([&] { device_.computeStream().wait(device_.stream(stream).record()); });
  return true;
}

int64_t Executor::reduceScatter(fsdpc_stream stream, ProcessGroup group, std::span<const Move> bucket, bool adds) {
  for (const auto &[source, target] : bucket)
    if (!adds && !liesIn(target.bytes, source.bytes))
      discard(target.bytes);
  // Where nothing is sharded, this only adds the micro-batch to the rank's own gradients.
  counters_.reduceScatters += state_.mesh().resident && group.size == 1 ? 0 : 1;
  if (reducesInline(stream))
    return start(FSDPC_STREAM_COMPUTE, "storing gradients", [&](Stream & /*on*/) {
      for (const auto &[source, target] : bucket) {
        const at::Tensor shard = device_.wrap(target.bytes, target.dtype);
        adds ? shard.add_(device_.wrap(source.bytes, source.dtype))
             : shard.copy_(device_.wrap(source.bytes, source.dtype));
      }
    });
  return start(stream, "reduce-scatter", [&](Stream &on) {
    communicator_.reduceScatter(on, group, transfersOf(bucket, &Move::target, &Move::source), adds);
  });
}

int64_t Executor::reduceAndUpdate(fsdpc_stream stream, ProcessGroup group, std::span<const Move> bucket,
                                  std::span<const int64_t> segments) {
  ++counters_.reduceScatters;
  return start(reducesInline(stream) ? FSDPC_STREAM_COMPUTE : stream, "reduce-scatter and update", [&](Stream &on) {
    early_.reduceAndApply(on, group, segments, transfersOf(bucket, &Move::target, &Move::source));
  });
}

int64_t Executor::allReduceInPlace(fsdpc_stream stream, ProcessGroup group, std::span<const Move> bucket) {
  ++counters_.allReduces;
  return start(stream, "all-reduce of replicas", [&](Stream &on) {
    communicator_.allReduceInPlace(on, group, transfersOf(bucket, &Move::target, &Move::source));
  });
}

int64_t Executor::copy(fsdpc_stream stream, const char *label, std::span<const Move> bucket, bool adds) {
  return start(stream, label, [&](Stream &on) { state_.offload().copy(on, bucket, adds); });
}

int64_t Executor::allReduce(fsdpc_stream stream, ProcessGroup group, Reduction reduction,
                            std::span<const double> values, double *results) {
  ++counters_.allReduces;
  return start(stream, "all-reduce",
               [&](Stream &on) { communicator_.allReduce(on, group, reduction, values, results); });
}

int64_t Executor::exchange(fsdpc_stream stream, std::span<const std::byte> value, const Exchange &exchange) {
  const at::Tensor sent = device_.wrap(exchange.sent());
  if (isIdle_ || failure_)
    communicate([&] { device_.computeStream().run([sent] { sent.zero_(); }); });
  else
    launch([sent, source = device_.wrap(value)] { sent.copy_(source); });
  return start(stream, "a collective of the model", [&](Stream &on) { exchange.issue(communicator_, on); });
}

int64_t Executor::shuffle(fsdpc_stream stream, ProcessGroup group, const Shuffle &shuffle, bool idleSendsZeros) {
  ++counters_.shuffles;
  if (idleSendsZeros && (isIdle_ || failure_))
    communicate(
        [&] { device_.computeStream().run([sent = device_.wrap(shuffle.sentBy(group, rank()))] { sent.zero_(); }); });
  return start(stream, "shuffle",
               [&](Stream &on) { communicator_.shuffle(on, group, shuffle.piecesFor(group, rank())); });
}

int64_t Executor::dispatch(fsdpc_stream stream, int64_t route, const int32_t *ends, const Dispatch &dispatch) {
  ++counters_.shuffles;
  const ProcessGroup group = groupOver(bitOf(Axis::Expert));
  return start(stream, dispatch.goesBack ? "return of tokens" : "dispatch of tokens", [&](Stream &on) {
    std::vector<int32_t> &known = routes_[route];
    if (known.empty()) {
      const std::string bytes = device_.read(std::as_bytes(std::span(ends, group.size * dispatch.experts)));
      known.resize(group.size * dispatch.experts);
      std::memcpy(known.data(), bytes.data(), bytes.size());
    }
    communicator_.shuffle(on, group, dispatch.piecesFor(group, rank(), known));
  });
}

void Executor::discard(std::span<std::byte> bytes) {
  communicate([&] { device_.poison(bytes); });
}

void Executor::zeroIfIdle(std::span<std::byte> bytes) {
  if (isIdle_)
    communicate([&] { device_.computeStream().run([buffer = device_.wrap(bytes)] { buffer.zero_(); }); });
}

int64_t Executor::broadcast(fsdpc_stream stream, const char *name, ProcessGroup group,
                            const std::function<std::vector<Piece>()> &pieces) {
  return start(stream, name, [&](Stream &on) {
    if (std::vector<Piece> bucket = pieces(); !bucket.empty()) {
      ++counters_.allGathers;
      communicator_.broadcast(on, group, std::move(bucket));
    }
  });
}

std::vector<DealtTensor> Executor::dealtTensors(std::span<const int64_t> entries, void *const *tensors) const {
  std::vector<DealtTensor> dealt;
  for (; !entries.empty(); entries = entries.subspan(kNumbersPerDealtTensor), tensors += 2)
    if (optimizer_.applies(entries[0]))
      dealt.push_back({static_cast<int>(entries[1]),
                       entries[2],
                       {entries[3], entries[4], entries[5], entries[6], entries[7], entries[8]},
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
  return device_.isHost() && state_.mesh().shards > 1 && !state_.declared()[state].info.split.isWhole() &&
         !state_.declared().isOffloaded(state);
}

int64_t Executor::stateGather(fsdpc_stream stream, std::span<const int64_t> entries, void *const *wholes) {
  return broadcast(stream, "gather of state", state_.replica(), [&] {
    std::vector<Piece> pieces;
    for (size_t entry = 0; entry < entries.size(); ++entry) {
      const size_t state = optimizer_.states()[entries[entry]];
      if (!state_.declared()[state].isPresent)
        continue;
      std::byte *whole = gathersToCaller(state) ? (*places_)(state) : static_cast<std::byte *>(wholes[entry]);
      if (const Part own = state_.declared().partOf(state); state_.declared().isOffloaded(state)) {
        const Dtype dtype = state_.declared()[state].info.dtype;
        const Move move{{own.bytes, dtype}, {{whole + bytesOf(dtype, own.firstElement), own.bytes.size()}, dtype}};
        state_.offload().copy(device_.stream(stream), {&move, 1}, /*adds=*/false);
      }
      std::ranges::copy(state_.declared().piecesOf(state, whole), std::back_inserter(pieces));
    }
    return pieces;
  });
}

void Executor::wait(int64_t ticket) {
  if (ticket == FSDPC_NO_TICKET)
    return;
  const auto hold = [&] { device_.computeStream().wait(tickets_[ticket].first); };
  communicate([&] {
    if (profile_ != nullptr && tickets_[ticket].first.stream != nullptr)
      profile_->time(FSDPC_STREAM_COMPUTE, concat("waiting for: ", tickets_[ticket].second), "", hold);
    else
      hold();
  });
}

void Executor::accumulate(int64_t accumulator, const double *sum, const double *count) {
  launch([=, this] {
    totals_[accumulator][0].add_(device_.wrap(sum, {}, Dtype::Double));
    totals_[accumulator][1].add_(device_.wrap(count, {}, Dtype::Double));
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
  compute(
      [&] { timed(FSDPC_STREAM_COMPUTE, "update", "", [&] { optimizer().step(segments, scale, skip, squares); }); });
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
      state_.offload().read(
          {static_cast<const std::byte *>(value), static_cast<size_t>(bytesOf(info.dtype, elementsIn(info.shape)))},
          place);
  });
}

} // namespace fsdpc
