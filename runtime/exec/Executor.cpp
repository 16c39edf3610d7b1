#include "runtime/exec/Executor.h"

#include "runtime/comm/Agreement.h"
#include "runtime/exec/CallSite.h"
#include "runtime/support/Error.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/isfinite.h>
#include <ATen/ops/zeros.h>
#include <c10/util/ScopeExit.h>

namespace fsdpc {

namespace {

/// What the guarded update reports for the runtime alone: the sum of all ranks' losses.
constexpr const char *kLossSum = "guard/loss";

} // namespace

Executor::Executor(std::shared_ptr<const Program> program, State &state, Communicator &communicator, Counters &counters)
    : program_(std::move(program)), state_(state), device_(state.device()), communicator_(communicator),
      counters_(counters), optimizer_(manifest(), state), early_(state, communicator, optimizer_),
      tables_(manifest(), device_), reportNames_(manifest().reports),
      hostReports_(device_, (reportNames_.size() + 1) * sizeof(double)), inputs_(manifest().inputs.size()) {
  state.checkLayout(manifest());
  const std::map<std::string, Kernel> generated =
      device_.load({program_->kernels(), manifest().kernels, manifest().cpuArch});
  sites_.reserve(manifest().sites.size());
  for (const SiteInfo &site : manifest().sites)
    sites_.emplace_back(site, manifest(), device_, generated);
  for (const BufferInfo &info : manifest().buffers) {
    const auto kept = std::ranges::find_if(state.buffers(), [&](const State::Buffer &buffer) {
      return static_cast<const TensorInfo &>(buffer.info) == info;
    });
    if (!info.constant && kept == state.buffers().end())
      throw Error("the buffer '", info.name(), "' was not in the model when training began");
    if (!info.constant)
      kept->info.written |= info.written;
    buffers_.push_back(info.constant ? makeBuffer(*program_, info, device_) : kept->tensor);
  }
  const auto doubles = at::TensorOptions(Dtype::Double).device(device_.torchDevice());
  totals_ = at::zeros({manifest().tallyCount, 2}, doubles);
  counts_ = at::zeros({manifest().counts}, doubles);
  if (!manifest().isEvaluation)
    reportNames_.emplace_back("skipped");
  reports_ = at::zeros({std::ssize(reportNames_)}, doubles);
  for (const DimInfo &dim : manifest().dims)
    dims_.push_back(dim.high);
  sizes_ = program_->evaluateSizes(dims_);
  for (const InputInfo &input : device_.isHost() ? std::vector<InputInfo>() : manifest().inputs)
    stagedInputs_.push_back(at::empty(evaluate(input.sizes, sizes_), doubles.dtype(input.dtype)));
}

Executor::~Executor() = default;

void Executor::checkBudget(int64_t rounds, const Guard &guard) const {
  if (!manifest().budget || manifest().budget->hasGradients)
    return;
  if (rounds > 1)
    throw AgreedError("the memory budget was planned for one micro-batch in a step, so it has no room to add up "
                      "gradients; compile with --micro-batches ",
                      rounds);
  if (guard.isOn())
    throw AgreedError("the memory budget was planned without clipping or skipping, so it has no room to keep the "
                      "gradients; compile with --disable=update-early, or export with that setting");
}

void Executor::planStep(int64_t rounds) {
  updatesEarly_ = manifest().updatesEarly && rounds == 1 && !optimizer_.guard().isOn();
  if (!updatesEarly_ && !hasGradients_)
    runTogether(communicator_, "allocating the gradients", [&] { optimizer_.provideGradients(); });
  hasGradients_ |= !updatesEarly_;
}

uint64_t Executor::patternOf(std::span<const BoundBatch> batches) const {
  if (batches.empty() ||
      std::ranges::any_of(batches, [&](const BoundBatch &each) { return each.dims != batches[0].dims; }))
    return 0;
  uint64_t pattern = mix({std::hash<std::string>()(manifest().hash), optimizer_.fingerprint()});
  for (const int64_t dim : batches[0].dims)
    pattern = mix({pattern, static_cast<uint64_t>(dim)});
  for (const at::Tensor &buffer : buffers_)
    pattern = mix({pattern, reinterpret_cast<uintptr_t>(buffer.const_data_ptr())});
  return pattern | 1;
}

void Executor::stage(const BoundBatch &batch) {
  if (batch.dims != dims_) {
    dims_ = batch.dims;
    sizes_ = program_->evaluateSizes(dims_);
    ++sizesVersion_;
  }
  for (size_t input = 0; input < inputs_.size(); ++input) {
    inputs_[input] = device_.isHost() ? batch.inputs[input].data() : stagedInputs_[input].data_ptr();
    if (!device_.isHost())
      device_.upload(device_.computeStream(), static_cast<std::byte *>(inputs_[input]), batch.inputs[input]);
  }
}

void Executor::runCount(const Memory &arena, const BoundBatch &batch) {
  stage(batch);
  run("count", arena);
}

void Executor::runSumCounts(const Memory &arena) { run("sum_counts", arena); }

void Executor::runMicroBatch(const Memory &arena, const BoundBatch *batch, bool isFirst, bool isLast, uint64_t seed,
                             Replays *replays) {
  accumulates_ = !isFirst;
  // Only a program that keeps something does otherwise in its last.
  isLast_ = isLast || manifest().keptBytes == 0;
  // A failure here is thrown after the collectives.
  std::exception_ptr early;
  try {
    if (updatesEarly_) {
      early_.reset();
      optimizer_.uploadTable();
    }
    if (isFirst)
      std::ignore = totals_.zero_();
    if (batch != nullptr) {
      stage(*batch);
      tables_.refresh(dims_, buffers_, [&] { run("tables", arena); });
    }
  } catch (...) {
    early = std::current_exception();
    if (updatesEarly_)
      early_.noteFailure();
  }
  isIdle_ = batch == nullptr;
  device_.setSeed(seed);
  run("micro_batch", arena, replays);
  if (early)
    std::rethrow_exception(early);
}

void Executor::runUpdate(const Memory &arena, Replays *replays) {
  const bool trains = !manifest().isEvaluation;
  if (trains && !updatesEarly_)
    optimizer_.uploadTable();
  accumulates_ = false;
  run(trains && optimizer_.guard().isOn() ? "guarded_update" : "update", arena, replays);
  if (const at::Tensor skipped = trains ? reports_[-1] : at::Tensor(); trains && optimizer_.guard().skipNonfinite) {
    const auto isFinite = [&](const char *name) {
      return at::isfinite(device_.wrap(reported(name), {}, Dtype::Double));
    };
    skipped.copy_(isFinite(kLossSum).logical_and(isFinite("grad_norm")).logical_not());
  } else if (trains) {
    skipped.zero_();
  }
  device_.download(device_.computeStream(), hostReports_.bytes().data(), bytesOf(reports_));
}

const double *Executor::reported(const std::string &name) const {
  const auto found = std::ranges::find(reportNames_, name);
  return found != reportNames_.end() ? reports_.const_data_ptr<double>() + (found - reportNames_.begin()) : nullptr;
}

bool Executor::isShown(size_t number) const { return reportNames_[number] != kLossSum; }

std::map<std::string, at::Tensor> Executor::numbers() const {
  std::map<std::string, at::Tensor> numbers;
  for (size_t number = 0; number < reportNames_.size(); ++number)
    if (isShown(number))
      numbers[reportNames_[number]] = reports_[number];
  return numbers;
}

Reports Executor::reports() const {
  Reports reports;
  for (size_t number = 0; number < reportNames_.size(); ++number)
    if (isShown(number))
      reports[reportNames_[number]] = reinterpret_cast<const double *>(hostReports_.bytes().data())[number];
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

void Executor::run(std::string_view function, const Memory &arena, Replays *replays) {
  const auto reset = c10::make_scope_exit([&] {
    isIdle_ = false;
    sink_ = nullptr;
    places_ = nullptr;
  });
  // The program is the whole computation: neither autograd nor the caller's autocast may add to it.
  const at::AutoDispatchBelowADInplaceOrView belowAutograd;
  const c10::impl::ExcludeDispatchKeyGuard noAutocast(c10::autocast_dispatch_keyset);
  const auto isRandom = [](const SiteInfo &site) { return site.randomKey.has_value(); };
  device_.runProgram([&] {
    if (replays == nullptr)
      queue(function, arena);
    else
      replays->run(
          concat(function, accumulates_ ? " again" : "", isLast_ ? "" : " with more to come",
                 updatesEarly_ ? " early" : ""),
          [&] { queue(function, arena); },
          function == "micro_batch" ? std::ranges::count_if(manifest().sites, isRandom) : 0);
  });
}

void Executor::queue(std::string_view function, const Memory &arena) {
  fsdpc_function &code = program_->function(function);
  device_.poison(arena.bytes().subspan(accumulates_ ? manifest().keptBytes : 0));
  if (updatesEarly_)
    early_.enter();
  code(reinterpret_cast<fsdpc_context *>(this), reinterpret_cast<char *>(arena.bytes().data()), sizes_.data());
  tickets_.clear();
  if (failure_)
    std::rethrow_exception(std::exchange(failure_, nullptr));
}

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

std::byte *Executor::placeOf(int64_t parameter, Store store) const {
  return places_ != nullptr ? (*places_)(manifest().parameters[parameter], store) : nullptr;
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
    const auto operands = callee.bind(tensors, sizes_, sizesVersion_);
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
      Transfer transfer = transfersOf(Store::Weights, entries.subspan(2 * entry, 1), wholes + entry).front();
      if (entries[(2 * entry) + 1] != bytesOf(transfer.dtype)) {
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
  std::ranges::transform(segments, wholes.begin(), [&](int64_t segment) { return resident(segment); });
  ++counters_.allGathers;
  return start(stream, "all-gather", [&](Stream &on) {
    communicator_.allGather(on, state_.replica(), transfersOf(Store::Weights, segments, wholes.data()));
  });
}

int64_t Executor::orthogonalStep(fsdpc_stream stream, std::span<const int64_t> entries, std::byte *room) {
  counters_.allGathers += 2;
  wait(start(stream, "gather for Muon", [&](Stream &on) {
    communicator_.broadcast(on, state_.replica(), optimizer().directionsToGather(entries, room));
  }));
  compute([&] { timed(FSDPC_STREAM_COMPUTE, "Muon", "", [&] { optimizer().orthogonalizeOwn(entries, room); }); });
  const int64_t ticket = start(stream, "gather for Muon", [&](Stream &on) {
    communicator_.broadcast(on, everyone(), optimizer().directionsToTakeBack(entries, room));
  });
  wait(ticket);
  compute([&] { optimizer().applyDirections(entries, reported(kLossSum)); });
  return ticket;
}

int64_t Executor::stateGather(fsdpc_stream stream, std::span<const int64_t> entries, void *const *wholes) {
  return start(stream, "gather of state", [&](Stream &on) {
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

at::Tensor Executor::gradientsAt(const void *whole, int64_t segment) const {
  const SegmentInfo &info = state_.segments()[segment];
  return device_.wrap(whole, {info.elements}, gradientDtypeOf(info.dtype));
}

void Executor::zeroIfIdle(std::span<const int64_t> segments, void *const *wholes) {
  for (size_t index = 0; isIdle_ && index < segments.size(); ++index)
    communicate(
        [&] { device_.computeStream().run([whole = gradientsAt(wholes[index], segments[index])] { whole.zero_(); }); });
}

int64_t Executor::reduceScatter(fsdpc_stream stream, std::span<const int64_t> segments, void *const *wholes) {
  zeroIfIdle(segments, wholes);
  return reduce(stream, segments, wholes, accumulates_);
}

int64_t Executor::reduceScatterOnce(fsdpc_stream stream, std::span<const int64_t> segments, void *const *wholes) {
  zeroIfIdle(segments, wholes);
  if (!accumulates_ && isLast_)
    return reduce(stream, segments, wholes, /*adds=*/false);
  const int64_t ticket = start(stream, "adding up gradients", [&](Stream &on) {
    for (size_t index = 0; index < segments.size(); ++index) {
      const at::Tensor latest = gradientsAt(wholes[index], segments[index]);
      const at::Tensor sum = gradientsAt(wholes[segments.size() + index], segments[index]);
      accumulates_ ? device_.addOn(on, sum, latest) : device_.copyOn(on, sum, latest);
    }
  });
  return isLast_ ? reduce(stream, segments, wholes + segments.size(), /*adds=*/false) : ticket;
}

int64_t Executor::reduce(fsdpc_stream stream, std::span<const int64_t> segments, void *const *wholes, bool adds) {
  for (size_t index = 0; !adds && !updatesEarly_ && index < segments.size(); ++index)
    communicate([&] { device_.poison(state_.shard(Store::Gradients, segments[index])); });
  // Where nothing is sharded, this only adds the micro-batch to the rank's own gradients.
  counters_.reduceScatters += state_.mesh().resident && state_.mesh().shards == 1 ? 0 : 1;
  return start(stream, updatesEarly_ ? "reduce-scatter and update" : "reduce-scatter", [&](Stream &on) {
    if (updatesEarly_)
      early_.reduceAndApply(on, segments, transfersOf(Store::Gradients, segments, wholes));
    else
      communicator_.reduceScatter(on, state_.replica(), transfersOf(Store::Gradients, segments, wholes), adds);
  });
}

int64_t Executor::allReduce(fsdpc_stream stream, bool inReplica, std::span<const double> values, double *sums) {
  ++counters_.allReduces;
  const Team team = inReplica ? state_.replica() : everyone();
  return start(stream, "all-reduce", [&](Stream &on) { communicator_.allReduce(on, team, values, sums); });
}

int64_t Executor::allReduceReplicas(fsdpc_stream stream, std::span<const int64_t> segments) {
  ++counters_.allReduces;
  return start(stream, "all-reduce of replicas", [&](Stream &on) {
    communicator_.allReduceInPlace(on, state_.twins(), transfersOf(Store::Gradients, segments, nullptr));
  });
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

void Executor::gradientSquares(std::span<const int64_t> segments, const double *divisor, double *squares) {
  compute([&] {
    timed(FSDPC_STREAM_COMPUTE, "gradient norm", "", [&] { optimizer().gradientSquares(segments, divisor, squares); });
  });
}

void Executor::optimizerStep(std::span<const int64_t> segments, const double *divisor, const double *guard,
                             double *squares) {
  compute([&] {
    if (updatesEarly_)
      early_.finish(squares);
    else
      timed(FSDPC_STREAM_COMPUTE, "update", "",
            [&] { optimizer().step(segments, divisor, guard, reported(kLossSum), squares); });
  });
}

void Executor::report(int64_t number, const double *value) {
  launch([=, this] { reports_[number].copy_(device_.wrap(value, {}, Dtype::Double)); });
}

void Executor::emit(int64_t parameter, Store store, const void *value) {
  const ParameterInfo &info = manifest().parameters[parameter];
  compute([&] {
    if (store == Store::Weights && sink_ != nullptr)
      (*sink_)(info, bytesOf(device_.wrap(value, info.shape, info.dtype).cpu()));
    if (!state_.recordOf(parameter).stores.contains(store) || gathersToCaller())
      return;
    if (std::byte *place = placeOf(parameter, store))
      at::from_blob(place, info.shape, dtypeIn(store, info.dtype))
          .copy_(device_.wrap(value, info.shape, dtypeIn(store, info.dtype)));
  });
}

} // namespace fsdpc
