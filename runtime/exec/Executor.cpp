#include "runtime/exec/Executor.h"

#include "runtime/comm/Agreement.h"
#include "runtime/exec/CallSite.h"
#include "runtime/exec/Check.h"
#include "runtime/support/Error.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>
#include <c10/util/ScopeExit.h>

namespace fsdpc {

namespace {

/// Checks the layout first, so that a program of another model declares no state.
LoadedCode loadFor(const State &state, const Program &program) {
  state.checkLayout(program.manifest());
  return state.device().load({program.kernels(), program.manifest().kernels, program.manifest().cpuArch});
}

/// Whether the arena holds what an earlier micro-batch has kept.
bool continuesStep(fsdpc_mode mode) { return mode == FSDPC_MODE_MIDDLE || mode == FSDPC_MODE_LAST; }

bool involvesHost(const Manifest &manifest) {
  const auto needsHost = [](const SiteInfo &site) {
    const bool isCustom = !site.op.starts_with("aten.") && !site.op.starts_with("fsdpc.");
    return isCustom || !site.binds.empty() || site.op == kCheckOperator;
  };
  return std::ranges::any_of(manifest.sites, needsHost) || manifest.offloading.uses(Space::Disk) ||
         std::ranges::any_of(manifest.offloading.places, &Places::updatesOnHost);
}

} // namespace

fsdpc_mode StepPlan::modeOf(int64_t microBatch) const {
  if (microBatches == 1)
    return isEarly ? FSDPC_MODE_EARLY : FSDPC_MODE_ONLY;
  if (microBatch == 0)
    return FSDPC_MODE_FIRST;
  return microBatch + 1 < microBatches ? FSDPC_MODE_MIDDLE : FSDPC_MODE_LAST;
}

std::string_view StepPlan::update() const {
  if (isEarly)
    return "early_update";
  return isGuarded ? "guarded_update" : "update";
}

Executor::Executor(std::shared_ptr<const Program> program, State &state, Communicator &communicator, Counters &counters)
    : program_(std::move(program)), state_(state), device_(state.device()), communicator_(communicator),
      counters_(counters), generated_(loadFor(state, *program_)), optimizer_(*program_, state, generated_.updates),
      early_(state, communicator, optimizer_), involvesHost_(involvesHost(manifest())),
      hostReports_(device_, (manifest().reports.size() + 1) * sizeof(double)), inputs_(manifest().inputs.size()) {
  sites_.reserve(manifest().sites.size());
  for (const SiteInfo &site : manifest().sites)
    sites_.emplace_back(site, manifest(), device_, generated_.calls);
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
  totals_ = at::zeros({manifest().accumulatorCount, 2}, doubles);
  counts_ = at::zeros({manifest().counts}, doubles);
  reports_ = at::zeros({std::ssize(manifest().reports)}, doubles);
  for (const DimInfo &dim : manifest().dims)
    dims_.push_back(dim.high);
  batchSizes_.values = program_->evaluateSizes(dims_, rank());
  for (const InputInfo &input : device_.isHost() || manifest().isCall() ? std::vector<InputInfo>() : manifest().inputs)
    stagedInputs_.push_back(at::empty(evaluate(input.sizes, batchSizes_.values), doubles.dtype(input.dtype)));
}

Executor::~Executor() = default;

void Executor::checkBudget(int64_t microBatches, const Guard &guard) const {
  if (!manifest().budget || manifest().budget->hasGradients)
    return;
  if (microBatches > 1)
    throw AgreedError(FSDPC_CODE_OVER_BUDGET,
                      "the memory budget was planned for one micro-batch in a step, so it has no room to add up "
                      "gradients; compile with --micro-batches ",
                      microBatches);
  if (guard.isOn())
    throw AgreedError(FSDPC_CODE_OVER_BUDGET,
                      "the memory budget was planned without clipping or skipping, so it has no room to keep the "
                      "gradients; compile with --disable=update-early, or export with that setting");
}

void Executor::provideGradients() {
  if (gradientsProvidedIn_ != state_.arrangement())
    runTogether(communicator_, "allocating the gradients", [&] { optimizer_.provideGradients(); });
  gradientsProvidedIn_ = state_.arrangement();
}

StepPlan Executor::planStep(int64_t microBatches, const Guard &guard) {
  const StepPlan plan{microBatches, manifest().updatesEarly && microBatches == 1 && !guard.isOn(), guard.isOn()};
  if (!plan.isEarly)
    provideGradients();
  return plan;
}

uint64_t Executor::patternOf(std::span<const BoundBatch> batches, const Guard &guard) const {
  if (involvesHost_ || batches.empty() ||
      std::ranges::any_of(batches, [&](const BoundBatch &each) { return each.dims != batches[0].dims; }))
    return 0;
  uint64_t pattern = mix({std::hash<std::string>()(manifest().hash), guard.isOn() ? 1U : 0U, state_.arrangement()});
  for (const int64_t dim : batches[0].dims)
    pattern = mix({pattern, static_cast<uint64_t>(dim)});
  for (const at::Tensor &buffer : buffers_)
    pattern = mix({pattern, reinterpret_cast<uintptr_t>(buffer.const_data_ptr())});
  return pattern | 1;
}

void Executor::setDims(const std::vector<int64_t> &dims) {
  if (dims != dims_) {
    dims_ = dims;
    // The table stays where it is, since a running function has its address.
    std::ranges::copy(program_->evaluateSizes(dims_, rank()), batchSizes_.values.begin());
    batchSizes_.version = ++lastSizesVersion_;
  }
}

void Executor::idle() {
  isIdle_ = true;
  if (state_.mesh().poolSize() == 1)
    return;
  std::vector<int64_t> smallest(dims_.size());
  std::ranges::transform(manifest().dims, smallest.begin(), &DimInfo::low);
  setDims(smallest);
}

void Executor::stage(const BoundBatch &batch) {
  setDims(batch.dims);
  for (size_t input = 0; input < inputs_.size(); ++input) {
    inputs_[input] = stagedInputs_.empty() ? batch.inputs[input].data() : stagedInputs_[input].data_ptr();
    if (!stagedInputs_.empty())
      device_.upload(device_.computeStream(), static_cast<std::byte *>(inputs_[input]), batch.inputs[input]);
  }
}

void Executor::runCount(const Memory &arena, const BoundBatch &batch) {
  stage(batch);
  run("count", arena);
}

void Executor::runSumCounts(const Memory &arena) { run("sum_counts", arena); }

void Executor::runMicroBatch(const Memory &arena, const BoundBatch *batch, fsdpc_mode mode, uint64_t seed,
                             Replays *replays) {
  const bool isEarly = mode == FSDPC_MODE_EARLY;
  const auto disarm = c10::make_scope_exit([&] { early_.disarm(); });
  // A failure here is thrown after the collectives.
  std::exception_ptr failure;
  try {
    if (isEarly) {
      early_.arm();
      optimizer_.uploadTable();
    }
    if (!continuesStep(mode))
      startSums();
    if (batch != nullptr)
      stage(*batch);
  } catch (...) {
    failure = std::current_exception();
    early_.noteFailure();
  }
  if (batch == nullptr)
    idle();
  device_.setSeed(seed);
  run("micro_batch", arena, mode, replays, isEarly ? optimizer_.variant() : 0);
  if (failure)
    std::rethrow_exception(failure);
  if (batch != nullptr)
    optimizer_.noteUses(batchSizes_.values);
}

void Executor::startSums() {
  std::ignore = totals_.zero_();
  optimizer_.forgetUses();
}

void Executor::setUp(const std::function<void()> &work) {
  try {
    work();
  } catch (...) {
    failure_ = std::current_exception();
  }
}

void Executor::runForward(const Memory &arena, const BoundBatch *batch, uint64_t seed, std::span<void *const> results) {
  if (batch != nullptr)
    setUp([&] { stage(*batch); });
  if (batch == nullptr)
    idle();
  tensors_ = results;
  device_.setSeed(seed);
  run(manifest().isCall() ? "call_forward" : "forward", arena);
}

void Executor::runBackward(const Memory &arena, const std::vector<int64_t> *dims, bool adds, uint64_t seed,
                           std::span<void *const> arguments) {
  setUp([&] {
    if (dims != nullptr)
      setDims(*dims);
    if (!adds)
      startSums();
    // Every backward ends with the sum over the replicas, so only the first of them may bring the earlier sum into it.
    for (size_t number = 0; adds && rank() >= state_.mesh().shards && number < manifest().parameters.size(); ++number)
      if (manifest().parameters[number].trained)
        std::ignore = device_.wrap(state_.owned(Store::Gradients, number).bytes).zero_();
  });
  if (dims == nullptr)
    idle();
  tensors_ = arguments;
  device_.setSeed(seed);
  run(manifest().isCall() ? "call_backward" : "backward", arena, adds ? FSDPC_MODE_LAST : FSDPC_MODE_ONLY);
  if (dims != nullptr)
    optimizer_.noteUses(batchSizes_.values);
}

void Executor::runUpdate(const Memory &arena, const StepPlan &plan, Replays *replays) {
  const bool runsRules = !manifest().isEvaluation && !plan.isEarly;
  if (runsRules)
    optimizer_.uploadTable();
  run(plan.update(), arena, FSDPC_MODE_ONLY, replays, runsRules ? optimizer_.variant() : 0);
  device_.download(device_.computeStream(), hostReports_.bytes().data(), bytesOf(reports_));
}

std::map<std::string, at::Tensor> Executor::numbers() const {
  std::map<std::string, at::Tensor> numbers;
  for (size_t number = 0; number < manifest().reports.size(); ++number)
    numbers[manifest().reports[number]] = reports_[number];
  return numbers;
}

Reports Executor::reports() const {
  Reports reports;
  for (size_t number = 0; number < manifest().reports.size(); ++number)
    reports[manifest().reports[number]] = reinterpret_cast<const double *>(hostReports_.bytes().data())[number];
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

void Executor::run(std::string_view function, const Memory &arena, fsdpc_mode mode, Replays *replays,
                   uint64_t variant) {
  const auto reset = c10::make_scope_exit([&] {
    isIdle_ = false;
    tensors_ = {};
    sink_ = nullptr;
    places_ = nullptr;
  });
  // The program is the whole computation: neither autograd nor the caller's autocast may add to it.
  const at::AutoDispatchBelowADInplaceOrView belowAutograd;
  const c10::impl::ExcludeDispatchKeyGuard noAutocast(c10::autocast_dispatch_keyset);
  const auto isRandom = [](const SiteInfo &site) { return site.randomKey.has_value(); };
  device_.runProgram([&] {
    if (replays == nullptr)
      queue(function, arena, mode);
    else
      replays->run(
          recordingOf(function, mode), variant, [&] { queue(function, arena, mode); },
          function == "micro_batch" ? std::ranges::count_if(manifest().sites, isRandom) : 0);
  });
}

std::string Executor::recordingOf(std::string_view function, fsdpc_mode mode) const {
  std::string name = concat(function, continuesStep(mode) && manifest().keptBytes > 0 ? " again " : " ");
  for (const int64_t set : manifest().modeSets)
    name += (set & mode) != 0 ? '1' : '0';
  return name;
}

void Executor::queue(std::string_view function, const Memory &arena, fsdpc_mode mode) {
  fsdpc_function &code = program_->function(function);
  device_.poison(arena.bytes().subspan(continuesStep(mode) ? manifest().keptBytes : 0));
  if (mode == FSDPC_MODE_EARLY)
    early_.enter();
  sizes_ = &batchSizes_;
  code(reinterpret_cast<fsdpc_context *>(this), reinterpret_cast<char *>(arena.bytes().data()),
       batchSizes_.values.data(), mode, tensors_.data());
  tickets_.clear();
  routes_.clear();
  if (failure_)
    std::rethrow_exception(std::exchange(failure_, nullptr));
}

} // namespace fsdpc
