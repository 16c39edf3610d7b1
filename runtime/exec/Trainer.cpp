#include "runtime/exec/Trainer.h"

#include "runtime/exec/BufferBackup.h"
#include "runtime/exec/Facts.h"
#include "runtime/support/Error.h"
#include "runtime/support/Hash.h"

#include <c10/util/ScopeExit.h>

#include <ranges>

namespace fsdpc {
namespace {

void checkDivisible(const Manifest &manifest, int64_t microBatches) {
  if (microBatches > 1 && !manifest.indivisible.empty())
    throw AgreedError("the batch cannot be divided into ", microBatches, " micro-batches: ", manifest.indivisible);
}

} // namespace

Trainer::Trainer(Backend backend, uint64_t seed)
    : device_(std::move(backend.device)), communicator_(std::move(backend.communicator)), firstSeed_(seed),
      replays_(std::in_place, *device_, *communicator_, counters_, backend.replays) {}

// Work in flight uses the recordings, those use the communicator, and that uses the memory.
Trainer::~Trainer() {
  for (const fsdpc_stream kind : {FSDPC_STREAM_COMPUTE, FSDPC_STREAM_GATHER, FSDPC_STREAM_REDUCE}) {
    try {
      device_->stream(kind).drain();
    } catch (const std::exception &) { // NOLINT(bugprone-empty-catch): it was reported when it happened.
    }
  }
  replays_.reset();
  communicator_.reset();
}

Executor &Trainer::executor() {
  if (executor_ == nullptr)
    throw Error("the trainer has no program for training yet");
  return *executor_;
}

State &Trainer::state() {
  if (!state_)
    throw Error("the trainer has no program yet");
  return *state_;
}

const Manifest &Trainer::manifest() { return executor().manifest(); }

void Trainer::use(const std::shared_ptr<const Program> &program) {
  if (program->manifest().isCall())
    throw Error("the program is a module call, which has no step");
  (program->manifest().isEvaluation ? evaluator_ : executor_) = &load(program);
}

Executor &Trainer::load(const std::shared_ptr<const Program> &program) {
  const Manifest &manifest = program->manifest();
  if (manifest.mesh.ranks != communicator_->size())
    throw Error("the program was compiled for ", manifest.mesh.ranks, " ranks, but the job has ",
                communicator_->size());
  if (const std::string target = c10::DeviceTypeName(device_->torchDevice().type(), true); manifest.target != target)
    throw Error("the program was compiled for the target ", manifest.target, ", but the trainer's is ", target);
  if (!executors_.contains(manifest.hash))
    checkFits(manifest);
  if (!state_) {
    state_ = std::make_unique<State>(*program, *device_, communicator_->rank(), offloadFolder_);
    state_->seed = firstSeed_;
  }
  if (!executors_.contains(manifest.hash)) {
    auto executor = std::make_unique<Executor>(program, *state_, *communicator_, counters_);
    if (!manifest.isEvaluation && !manifest.isCall())
      state_->reserveDiskFor(manifest);
    executors_.emplace(manifest.hash, std::move(executor));
  }
  return *executors_.at(manifest.hash);
}

void Trainer::checkFits(const Manifest &manifest) const {
  if (const int64_t bytes = plannedBytes(manifest); bytes > device_->capacityBytes())
    throw Error("the plan needs ", bytes >> 20, " MiB on each rank, of which ", manifest.arenaBytes >> 20,
                " MiB are activations and gathered weights, but ", device_->name(), " has ",
                device_->capacityBytes() >> 20, " MiB; use more ranks or smaller batches");
}

Agreed Trainer::agreeOn(const Executor *executor, Intent intent, const std::function<void(Intent &)> &prepare) {
  if (!torn_.empty())
    throw CommunicationError(torn_);
  if (intent.error.empty())
    intent.error = errorOf(
        [&] {
          if (executor == nullptr)
            throw Error("the trainer has no program for ", intent.call, " yet");
          state_->offload().check();
          const Manifest &manifest = executor->manifest();
          intent.facts.push_back({"the program, perhaps because of an option of the compiler or a loop over a set",
                                  manifest.protocol.empty() ? manifest.hash : manifest.protocol});
          intent.facts.push_back({"the number of steps so far", concat(state_->step)});
          intent.details = [executor] { return factsOf(executor->program()); };
          prepare(intent);
        },
        &intent.code);
  return agree(*communicator_, intent);
}

void Trainer::registerState() {
  if (std::exchange(isStateRegistered_, true))
    return;
  for (const int64_t axes : {bitOf(Axis::Replica) | kStateAxes, kStateAxes, bitOf(Axis::Replica), kPoolAxes,
                             bitOf(Axis::Expert), bitOf(Axis::Context), bitOf(Axis::Tensor)})
    communicator_->prepare(state_->groupOver(axes));
  for (const SegmentInfo &segment : state_->segments())
    if (segment.slabAxis)
      communicator_->prepare(state_->groupOver(kStateAxes & ~bitOf(*segment.slabAxis)));
  for (const Store store : kStores)
    communicator_->registerMemory(state_->memory(store));
  communicator_->registerMemory(state_->words());
}

void Trainer::drainStreams() {
  for (const fsdpc_stream kind : {FSDPC_STREAM_COMPUTE, FSDPC_STREAM_GATHER, FSDPC_STREAM_REDUCE})
    device_->stream(kind).drain();
}

void Trainer::arrangeState() {
  const Manifest &planned = manifest();
  // The ranks have one program, or one protocol. With the second, only some may need another arena off the device.
  const bool isDue = !state_->isArrangedFor(planned);
  if (planned.protocol.empty() || !planned.offloading.folder
          ? !isDue
          : agree(*communicator_, {.call = "moving the state", .count = isDue ? 1 : 0}).count == 0)
    return;
  runTogether(*communicator_, "moving the state", [&] { state_->checkMovable(planned); });
  drainStreams();
  // The last program's arena may take the room that this one has planned for the state.
  replays_->forget();
  if (arena_)
    communicator_->unregisterMemory(*arena_);
  arena_.reset();
  try {
    runTogether(*communicator_, "moving the state", [&] { state_->arrangeFor(planned); });
  } catch (const AgreedError &reason) {
    tear("while its state was moved, so the job must resume from a checkpoint", reason);
  }
}

void Trainer::reallocate(std::unique_ptr<Memory> &memory, int64_t bytes, const std::string &purpose) {
  drainStreams();
  if (memory) {
    replays_->forget();
    communicator_->unregisterMemory(*memory);
  }
  memory.reset();
  std::unique_ptr<Memory> larger;
  runTogether(*communicator_, "allocating " + purpose, [&] { larger = device_->allocate(bytes); });
  memory = std::move(larger);
  communicator_->registerMemory(*memory);
}

void Trainer::prepareMemory(Executor &executor) {
  registerState();
  if (&executor == executor_)
    arrangeState();
  for (size_t segment = 0; const Places &expected : executor.manifest().offloading.places)
    if (state_->places()[segment++].weights != Space::Device && expected.weights == Space::Device)
      throw AgreedError("the program expects weights on the device that are offloaded; compile it with --offload-to");
  state_->declared().place(*communicator_, executor.optimizer().states());
  int64_t bytes = arenaBytesFor(executor);
  // Programs that differ from rank to rank must still replace the arena together.
  if (!executor.manifest().protocol.empty())
    bytes = agree(*communicator_, {.call = "sizing the arena", .count = bytes}).count;
  if (!arena_ || bytes != arenaBytes_) {
    reallocate(arena_, bytes, "the arena");
    arenaBytes_ = bytes;
  }
  if (state_->mesh().poolSize() > 1)
    if (const int64_t needed = pool().bytesFor(executor.program()); !pooled_ || std::ssize(pooled_->bytes()) < needed)
      reallocate(pooled_, needed, "the pooled micro-batch");
  const std::optional<Budget> budget = budgetOf(executor);
  device_->limitWorkspace(budget ? budget->bytes - budget->fixedBytes - bytes : INT64_MAX);
}

const std::optional<Budget> &Trainer::budgetOf(const Executor &executor) const {
  return (executor_ != nullptr ? *executor_ : executor).manifest().budget;
}

int64_t Trainer::arenaBytesFor(const Executor &executor) const {
  const int64_t ofTraining = executor_ != nullptr ? executor_->manifest().arenaBytes : 0;
  return std::max(executor.manifest().arenaBytes, budgetOf(executor) ? ofTraining : arenaBytes_);
}

bool Trainer::hasRoomToCopyState() {
  const std::optional<Budget> &budget = manifest().budget;
  if (state_->isAnyOffloaded())
    return false;
  return !budget || !device_->isHost() ||
         (2 * budget->fixedBytes) + budget->workspaceBytes + arenaBytes_ <= budget->bytes;
}

uint64_t Trainer::seedOf(int64_t microBatch) const {
  return mix({state_->seed, static_cast<uint64_t>(state_->step), static_cast<uint64_t>(communicator_->rank()),
              static_cast<uint64_t>(microBatch)});
}

void Trainer::prepareForward(Executor &executor, int64_t count, const std::function<BoundBatch(int64_t)> &batchAt) {
  // Outside any recording, since it is needed only now and then, and perhaps on some ranks only.
  if (state_->hasStaleCopies() && profile_ && !executor.manifest().isEvaluation)
    profile_->time(FSDPC_STREAM_COMPUTE, "rounding the weights", "", [&] { state_->roundAll(); });
  else if (state_->hasStaleCopies())
    state_->roundAll();
  if (executor.manifest().counts == 0)
    return;
  const std::string error = errorOf([&] {
    executor.clearCounts();
    for (int64_t number = 0; number < count; ++number)
      executor.runCount(*arena_, batchAt(number));
  });
  agree(*communicator_, {.call = "counting the batch", .error = error});
  executor.runSumCounts(*arena_);
}

void Trainer::runMicroBatches(Executor &executor, const StepPlan &plan, const RankPool::Turns &turns, int64_t count,
                              const std::function<BoundBatch(int64_t)> &batchAt, const BufferBackup &backup,
                              Replays *replays) {
  prepareForward(executor, count, batchAt);
  // A rank that fails still takes part in every collective, and tells the others at the end. It
  // computes no more, unless a recording is all that it can take part with.
  std::string error;
  const auto attempt = [&](const std::function<void()> &work) {
    const std::string latest = errorOf(work);
    error = error.empty() ? latest : error;
  };
  for (int64_t turn = 0; const std::optional<int64_t> number : turns.own) {
    std::optional<RankPool::Work> work;
    if (number && (error.empty() || (replays != nullptr && replays->isReplaying())))
      attempt([&] { work = {batchAt(*number), seedOf(*number)}; });
    const fsdpc_mode mode = plan.modeOf(turn++);
    pool().runWithBuffers(std::move(work), pooled_.get(), [&](const RankPool::Work *shared) {
      attempt([&] {
        executor.runMicroBatch(*arena_, shared != nullptr ? &shared->batch : nullptr, mode,
                               shared != nullptr ? shared->seed : 0, replays);
      });
    });
  }
  // What a disk has lost is the cause of any other error.
  if (const std::string ofDisk = errorOf([&] { state_->offload().check(); }); !ofDisk.empty())
    error = ofDisk;
  try {
    agree(*communicator_, {.call = "the update", .error = error, .isJointWork = state_->mesh().splitsWork()});
  } catch (const AgreedError &reason) {
    backup.restore();
    if (agree(*communicator_, {.call = "a failed disk", .count = state_->offload().hasFailed() ? 1 : 0}).count != 0)
      tear("with its offloaded state, so the job must resume from a checkpoint", reason);
    if (agree(*communicator_, {.call = "a failed step", .count = plan.isEarly && executor.isTorn() ? 1 : 0}).count == 0)
      throw;
    tear("after its update had begun, so the job must resume from a checkpoint "
         "(compiled with --disable=update-early, it could go on)",
         reason);
  }
}

void Trainer::tear(const std::string &how, const AgreedError &reason) {
  torn_ = concat("step ", state_->step + 1, " failed ", how, ": ", reason.what());
  throw CommunicationError(torn_);
}

void Trainer::runUpdate(Executor &executor, const StepPlan &plan, Replays *replays) {
  if (!executor.optimizer().mayFail() && !executor.manifest().offloading.uses(Space::Disk)) {
    executor.runUpdate(*arena_, plan, replays);
  } else {
    // A rank that fails goes on with the collectives, so the others may have taken in what it did not compute.
    try {
      agree(*communicator_, {.call = "the end of the update", .error = errorOf([&] {
                                                                executor.runUpdate(*arena_, plan, replays);
                                                                state_->offload().check();
                                                              })});
    } catch (const AgreedError &reason) {
      tear("inside the optimizer's update, so the job must resume from a checkpoint", reason);
    }
  }
  pending_ = {device_->computeStream().record(), state_->step + 1, std::nullopt};
  lastToReport_ = &executor;
}

void Trainer::step(std::span<const Batch> batches, const StepSettings &settings, const std::string &refusal) {
  std::vector<BoundBatch> bound;
  std::unique_ptr<BufferBackup> backup;
  const Intent intent{.call = "step", .error = refusal, .facts = factsOf(settings), .count = std::ssize(batches)};
  auto [microBatches, pattern] = agreeOn(executor_, intent, [&](Intent &own) {
    if (manifest().isSplit())
      throw Error("the program has a separate forward and backward, and no fused step; compile it without "
                  "--split-backward");
    for (const Batch &batch : batches)
      bound.push_back(bindBatch(manifest(), batch, *device_));
    checkSettings(settings.groups, manifest().settings.groups);
    device_->runProgram([&] { backup = std::make_unique<BufferBackup>(*state_); });
    own.pattern = profile_ ? 0 : executor_->patternOf(bound, settings.guard);
  });
  if (microBatches == 0)
    throw AgreedError("no rank has a batch for this step");
  const RankPool::Turns turns = pool().takeTurns(std::ssize(bound), microBatches, bound);
  microBatches = std::ssize(turns.own);
  if (state_->mesh().poolSize() > 1) {
    const BoundBatch typical{{}, turns.dims.value_or(std::vector<int64_t>())};
    const uint64_t own = turns.dims && !profile_ ? executor_->patternOf({&typical, 1}, settings.guard) : 0;
    pattern = agree(*communicator_, {.call = "the turns of a step", .count = microBatches, .pattern = own}).pattern;
  }
  checkDivisible(manifest(), microBatches);
  executor_->checkBudget(microBatches, settings.guard);
  prepareMemory(*executor_);
  const StepPlan plan = executor_->planStep(microBatches, settings.guard);
  Optimizer &optimizer = executor_->optimizer();
  // The rules must know whether the last step was skipped. Where steps may be, they run after the micro-batches, which
  // keep the device busy while the host waits for that answer. So they do if they must know which parameters were used.
  const bool maySkip = settings.guard.skipNonfinite;
  const bool runsRulesLate = maySkip || manifest().maySkipParameters();
  if (!runsRulesLate) {
    if (pending_ && pending_->changes)
      settle();
    optimizer.prepare(*communicator_, settings);
  }
  executor_->setProfile(profile_.get());
  const auto stopProfiling = c10::make_scope_exit([&] { executor_->setProfile(nullptr); });
  replays_->beginStep(pattern, manifest().hash);
  split_.clearGradients();
  runMicroBatches(
      *executor_, plan, turns, std::ssize(bound), [&](int64_t number) { return bound[number]; }, *backup, &*replays_);
  settle();
  try {
    if (runsRulesLate)
      optimizer.prepare(*communicator_, settings);
  } catch (const AgreedError &) {
    backup->restore();
    throw;
  }
  endStep(*executor_, plan, maySkip, &*replays_);
  if (maySkip)
    device_->runProgram([&] { backup->restoreIf(numbers().at("skipped")); });
  counters_.replayedSteps += replays_->wasReplayed() ? 1 : 0;
}

void Trainer::endStep(Executor &executor, const StepPlan &plan, bool maySkip, Replays *replays) {
  runUpdate(executor, plan, replays);
  if (maySkip)
    pending_->changes = executor.optimizer().changes();
  else
    state_->commit(executor.optimizer().changes());
  ++state_->step;
  if (profile_)
    profile_->endStep();
  if (device_->isHost())
    settle();
}

void Trainer::evaluate(int64_t count, const std::function<Batch(int64_t)> &batchAt, const std::string &refusal) {
  std::unique_ptr<BufferBackup> backup;
  const int64_t microBatches =
      agreeOn(evaluator_, {.call = "evaluate", .error = refusal, .count = count}, [&](Intent & /*own*/) {
        backup = std::make_unique<BufferBackup>(*state_);
      }).count;
  if (microBatches == 0)
    throw AgreedError("no rank has a batch to evaluate");
  checkDivisible(evaluator_->manifest(), microBatches);
  prepareMemory(*evaluator_);
  const auto boundAt = [&](int64_t number) { return bindBatch(evaluator_->manifest(), batchAt(number), *device_); };
  const RankPool::Turns turns = pool().takeTurns(count, microBatches, {});
  const StepPlan plan{std::ssize(turns.own)};
  runMicroBatches(*evaluator_, plan, turns, count, boundAt, *backup, nullptr);
  settle();
  runUpdate(*evaluator_, plan, nullptr);
}

std::map<std::string, at::Tensor> Trainer::numbers() const {
  if (lastToReport_ == nullptr)
    throw Error("the trainer has not run a step yet");
  return lastToReport_->numbers();
}

const Reports &Trainer::settle() {
  if (!pending_)
    return reports_;
  device_->computeStream().synchronize(pending_->end);
  communicator_->check();
  // The host of a GPU learns only now what the disk has done in that step.
  if (const std::string error = torn_.empty() ? errorOf([&] { state_->offload().check(); }) : ""; !error.empty()) {
    torn_ = concat("step ", pending_->step,
                   " failed with its offloaded state, so the job must resume from a checkpoint: ", error);
    throw CommunicationError(torn_);
  }
  const Pending ended = *std::exchange(pending_, std::nullopt);
  reports_ = lastToReport_->reports();
  if (lastToReport_->manifest().isEvaluation || reports_.at("skipped") != 0)
    return reports_;
  if (ended.changes)
    state_->commit(*ended.changes);
  const char *const advice = "; skip_nonfinite=True skips such a step";
  if (!std::isfinite(reports_["grad_norm"]))
    warnings_.push_back(
        concat("in step ", ended.step, ", the gradient, which has gone into the weights, is not finite", advice));
  else if (reports_["count"] != 0 && !std::isfinite(reports_["loss"]))
    warnings_.push_back(concat("in step ", ended.step, ", the loss is not finite", advice));
  return reports_;
}

const Reports &Trainer::reportsOf(int64_t step) { return pending_ && pending_->step <= step ? settle() : reports_; }

void Trainer::gatherWeights(const TensorSink &sink) {
  agreeOn({.call = "state_dict"}, [] {});
  prepareMemory(*executor_);
  std::string error = errorOf([&] {
    executor_->runGatherWeights(*arena_, sink);
    state_->offload().check();
  });
  for (const State::Buffer &buffer : state_->buffers()) {
    if (!buffer.info.isInStateDict())
      continue;
    const std::string value = fromRankZero(*communicator_, bytesOf(buffer.tensor.cpu()));
    if (error.empty())
      error = errorOf([&] { sink(buffer.info, std::as_bytes(std::span(value))); });
  }
  agree(*communicator_, {.call = "the end of state_dict", .error = error});
}

void Trainer::gatherOptimizerState(const StatePlaces &places) {
  agreeOn({.call = "optimizer_state_dict"}, [] {});
  prepareMemory(*executor_);
  agree(*communicator_, {.call = "the end of optimizer_state_dict", .error = errorOf([&] {
                                                                      executor_->runGatherOptimizerState(*arena_,
                                                                                                         places);
                                                                      state_->offload().check();
                                                                    })});
  const DeclaredState &declared = state_->declared();
  std::vector<bool> isInProgram(declared.size());
  for (const size_t state : executor_->optimizer().states())
    isInProgram[state] = true;
  for (size_t parameter = 0; parameter < state_->parameters().size(); ++parameter)
    for (const auto &[key, state] : declared.of(parameter))
      if (!isInProgram[state] && declared[state].isPresent && !declared[state].info.onHost)
        gatherUndeclared(state, places);
}

void Trainer::gatherUndeclared(size_t state, const StatePlaces &places) {
  const StateInfo &info = state_->declared()[state].info;
  const int senders = info.split.isWhole() ? 1 : state_->mesh().shards;
  const std::span stored = state_->declared().partOf(state).bytes;
  std::string own(state_->rank() < senders ? stored.size() : 0, '\0');
  runTogether(*communicator_, "optimizer_state_dict",
              [&] { state_->offload().read(stored.first(own.size()), reinterpret_cast<std::byte *>(own.data())); });
  const std::vector<std::string> parts = communicator_->exchange(own);
  std::byte *place = places(state);
  for (int shard = 0; place != nullptr && shard < senders; ++shard)
    std::ranges::copy(std::as_bytes(std::span(parts[shard])), place + bytesOf(info.dtype, info.split.firstIn(shard)));
}

void Trainer::replaceOptimizerState(const std::map<size_t, double> &present) {
  DeclaredState &declared = state_->declared();
  arrangeState();
  // The program's state is placed first, so that it all lies in one range of addresses.
  declared.place(*communicator_, executor().optimizer().states());
  const auto numbers = std::views::keys(present);
  declared.provide(*communicator_, std::vector(numbers.begin(), numbers.end()));
  for (size_t state = 0; state < declared.size(); ++state) {
    if (const auto found = present.find(state); found != present.end())
      declared.makePresent(state, found->second);
    else
      declared.clear(state);
  }
}

} // namespace fsdpc
