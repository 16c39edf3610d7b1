#include "runtime/exec/Executor.h"

#include "runtime/exec/CallSite.h"
#include "runtime/support/Error.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/zeros.h>

namespace fsdpc {

Executor::Executor(std::shared_ptr<const Program> program, State &state, Device &device, Communicator &communicator,
                   Counters &counters)
    : program_(std::move(program)), state_(state), device_(device), communicator_(communicator), counters_(counters) {
  state.checkLayout(manifest());
  sites_.reserve(manifest().sites.size());
  for (const SiteInfo &site : manifest().sites)
    sites_.emplace_back(site, manifest(), device);
  for (const BufferInfo &info : manifest().buffers) {
    const auto kept = std::ranges::find_if(state.buffers(), [&](const State::Buffer &buffer) {
      return static_cast<const TensorInfo &>(buffer.info) == info;
    });
    if (!info.constant && kept == state.buffers().end())
      throw Error("the buffer '", info.name(), "' was not in the model when training began");
    if (!info.constant)
      kept->info.written |= info.written;
    buffers_.push_back(info.constant ? makeBuffer(*program_, info, device) : kept->tensor);
  }
  const auto doubles = at::TensorOptions(Dtype::Double).device(device.torchDevice());
  totals_ = at::zeros({manifest().tallyCount, 2}, doubles);
  reports_ = at::zeros({std::ssize(manifest().reports)}, doubles);
  for (const DimInfo &dim : manifest().dims)
    dims_.push_back(dim.high);
  sizes_ = program_->evaluateSizes(dims_);
}

Executor::~Executor() = default;

void Executor::runMicroBatch(const Memory &arena, const BoundBatch *batch, bool isFirst, uint64_t seed) {
  if (batch != nullptr && batch->dims != dims_) {
    dims_ = batch->dims;
    sizes_ = program_->evaluateSizes(dims_);
    ++sizesVersion_;
  }
  if (isFirst)
    std::ignore = totals_.zero_();
  batch_ = batch;
  isIdle_ = batch == nullptr;
  accumulates_ = !isFirst;
  seed_ = seed;
  run("micro_batch", arena);
}

Reports Executor::runUpdate(const Memory &arena, Optimizer *optimizer) {
  optimizer_ = optimizer;
  run(optimizer != nullptr && optimizer->guard().isOn() ? "guarded_update" : "update", arena);
  const at::Tensor values = reports_.cpu();
  Reports reports;
  for (size_t number = 0; number < manifest().reports.size(); ++number)
    reports[manifest().reports[number]] = values.const_data_ptr<double>()[number];
  return reports;
}

void Executor::runGatherWeights(const Memory &arena, const TensorSink &sink) {
  sink_ = &sink;
  run("gather_weights", arena);
}

void Executor::runGatherOptimizerState(const Memory &arena, const StatePlaces &places) {
  places_ = &places;
  run("gather_optimizer_state", arena);
}

void Executor::run(std::string_view function, const Memory &arena) {
  fsdpc_function &code = program_->function(function);
  // The program is the whole computation: neither autograd nor the caller's autocast may add to it.
  const at::AutoDispatchBelowADInplaceOrView belowAutograd;
  const c10::impl::ExcludeDispatchKeyGuard noAutocast(c10::autocast_dispatch_keyset);
  device_.runProgram([&] {
    code(reinterpret_cast<fsdpc_context *>(this), reinterpret_cast<char *>(arena.bytes().data()), sizes_.data());
  });
  tickets_.clear();
  batch_ = nullptr;
  isIdle_ = false;
  sink_ = nullptr;
  places_ = nullptr;
  optimizer_ = nullptr;
  if (failure_)
    std::rethrow_exception(std::exchange(failure_, nullptr));
}

template <typename Work> void Executor::compute(Work work) noexcept {
  if (!isIdle_ && !failure_)
    communicate(work);
}

template <typename Work> void Executor::communicate(Work work) noexcept {
  try {
    work();
  } catch (...) {
    failure_ = std::current_exception();
  }
}

template <typename Issue> int64_t Executor::start(fsdpc_stream kind, Issue issue) noexcept {
  Stream &stream = device_.stream(kind);
  communicate([&] {
    stream.wait(device_.stream(FSDPC_STREAM_COMPUTE).record());
    issue(stream);
  });
  tickets_.push_back(stream.record());
  return std::ssize(tickets_) - 1;
}

std::byte *Executor::placeOf(int64_t parameter, Store store) const {
  return places_ != nullptr ? (*places_)(manifest().parameters[parameter], store) : nullptr;
}

at::Tensor Executor::wrap(const void *data, at::IntArrayRef shape, Dtype dtype) const {
  return at::from_blob(const_cast<void *>(data), shape, at::TensorOptions(dtype).device(device_.torchDevice()));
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

Optimizer &Executor::optimizer() const {
  if (optimizer_ == nullptr)
    throw Error("the program updates its weights outside a training step");
  return *optimizer_;
}

void Executor::writeBuffer(int64_t buffer, const void *value) {
  const at::Tensor &target = buffers_[buffer];
  compute([&] { target.copy_(wrap(value, target.sizes(), target.scalar_type())); });
}

void Executor::call(int64_t site, void *const *tensors) {
  compute([&] { sites_[site].run(tensors, sizes_, sizesVersion_, seed_); });
}

int64_t Executor::allGather(fsdpc_stream stream, std::span<const int64_t> entries, void *const *wholes) {
  ++counters_.allGathers;
  return start(stream, [&](Stream &on) {
    std::vector<Transfer> bucket;
    for (size_t entry = 0; entry < entries.size() / 2; ++entry) {
      Transfer transfer = transfersOf(Store::Weights, entries.subspan(2 * entry, 1), wholes + entry).front();
      if (entries[(2 * entry) + 1] != bytesOf(transfer.dtype)) {
        const int64_t elements = transfer.shardBytes / bytesOf(transfer.dtype);
        const at::Tensor shard = wrap(transfer.shard, {elements}, transfer.dtype);
        const int64_t bytes = bytesOf(Dtype::BFloat16, elements);
        transfer = {transfer.whole + (state_.shardIndex() * bytes), transfer.whole, bytes, Dtype::BFloat16};
        device_.copyOn(on, wrap(transfer.shard, {elements}, transfer.dtype), shard);
      }
      bucket.push_back(transfer);
    }
    communicator_.allGather(on, state_.replica(), std::move(bucket));
  });
}

int64_t Executor::allGatherResident(fsdpc_stream stream, std::span<const int64_t> segments) {
  std::vector<void *> wholes(segments.size());
  std::ranges::transform(segments, wholes.begin(), [&](int64_t segment) { return resident(segment); });
  ++counters_.allGathers;
  return start(stream, [&](Stream &on) {
    communicator_.allGather(on, state_.replica(), transfersOf(Store::Weights, segments, wholes.data()));
  });
}

int64_t Executor::orthogonalStep(fsdpc_stream stream, std::span<const int64_t> entries, std::byte *room) {
  counters_.allGathers += 2;
  wait(start(stream, [&](Stream &on) {
    communicator_.broadcast(on, state_.replica(), optimizer().directionsToGather(entries, room));
  }));
  compute([&] { optimizer().orthogonalizeOwn(entries, room); });
  const int64_t ticket = start(stream, [&](Stream &on) {
    communicator_.broadcast(on, everyone(), optimizer().directionsToTakeBack(entries, room));
  });
  wait(ticket);
  compute([&] { optimizer().applyDirections(entries); });
  return ticket;
}

int64_t Executor::stateGather(fsdpc_stream stream, std::span<const int64_t> entries, void *const *wholes) {
  return start(stream, [&](Stream &on) {
    std::vector<Piece> pieces;
    for (size_t entry = 0; entry < entries.size() / 2; ++entry) {
      const int64_t parameter = entries[2 * entry];
      const auto store = static_cast<Store>(entries[(2 * entry) + 1]);
      if (!state_.recordOf(parameter).stores.contains(store))
        continue;
      std::byte *whole = gathersToCaller() ? placeOf(parameter, store) : static_cast<std::byte *>(wholes[entry]);
      std::ranges::copy(state_.piecesOf(store, parameter, whole), std::back_inserter(pieces));
    }
    if (!pieces.empty()) {
      ++counters_.allGathers;
      communicator_.broadcast(on, state_.replica(), std::move(pieces));
    }
  });
}

int64_t Executor::reduceScatter(fsdpc_stream stream, std::span<const int64_t> segments, void *const *wholes) {
  for (size_t index = 0; isIdle_ && index < segments.size(); ++index)
    communicate([&] {
      wrap(wholes[index], {state_.segments()[segments[index]].elements},
           gradientDtypeOf(state_.segments()[segments[index]].dtype))
          .zero_();
    });
  // Where nothing is sharded, this only adds the micro-batch to the rank's own gradients.
  counters_.reduceScatters += state_.mesh().resident && state_.mesh().shards == 1 ? 0 : 1;
  return start(stream, [&](Stream &on) {
    communicator_.reduceScatter(on, state_.replica(), transfersOf(Store::Gradients, segments, wholes), accumulates_);
  });
}

int64_t Executor::allReduce(fsdpc_stream stream, bool inReplica, std::span<const double> values, double *sums) {
  ++counters_.allReduces;
  const Team team = inReplica ? state_.replica() : everyone();
  return start(stream, [&](Stream &on) { communicator_.allReduce(on, team, values, sums); });
}

int64_t Executor::allReduceReplicas(fsdpc_stream stream, std::span<const int64_t> segments) {
  ++counters_.allReduces;
  return start(stream, [&](Stream &on) {
    communicator_.allReduceInPlace(on, state_.twins(), transfersOf(Store::Gradients, segments, nullptr));
  });
}

void Executor::wait(int64_t ticket) {
  communicate([&] { device_.stream(FSDPC_STREAM_COMPUTE).wait(tickets_[ticket]); });
}

void Executor::tally(int64_t number, const double *sum, const double *count) {
  compute([&] {
    totals_[number][0].add_(wrap(sum, {}, Dtype::Double));
    totals_[number][1].add_(wrap(count, {}, Dtype::Double));
  });
}

void Executor::totals(double *out) {
  compute([&] { wrap(out, totals_.sizes(), Dtype::Double).copy_(totals_); });
}

void Executor::gradientSquares(std::span<const int64_t> segments, const double *divisor, double *squares) {
  compute([&] { optimizer().gradientSquares(segments, divisor, squares); });
}

void Executor::optimizerStep(std::span<const int64_t> segments, const double *divisor, const double *guard,
                             double *squares) {
  compute([&] { optimizer().step(segments, divisor, guard, squares); });
}

void Executor::report(int64_t number, const double *value) {
  compute([&] { reports_[number].copy_(wrap(value, {}, Dtype::Double)); });
}

void Executor::emit(int64_t parameter, Store store, const void *value) {
  const ParameterInfo &info = manifest().parameters[parameter];
  compute([&] {
    if (store == Store::Weights && sink_ != nullptr)
      (*sink_)(info, bytesOf(wrap(value, info.shape, info.dtype).cpu()));
    if (!state_.recordOf(parameter).stores.contains(store) || gathersToCaller())
      return;
    if (std::byte *place = placeOf(parameter, store))
      at::from_blob(place, info.shape, dtypeIn(store, info.dtype))
          .copy_(wrap(value, info.shape, dtypeIn(store, info.dtype)));
  });
}

} // namespace fsdpc
