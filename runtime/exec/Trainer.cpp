#include "runtime/exec/Trainer.h"

#include "runtime/support/Error.h"
#include "runtime/support/Hash.h"

#include <iomanip>

namespace fsdpc {
namespace {

std::string describe(const GroupSettings &group) {
  return concat(std::setprecision(12), "lr=", group.lr, " betas=(", group.beta1, ", ", group.beta2, ") eps=", group.eps,
                " weight_decay=", group.weightDecay);
}

} // namespace

Trainer::Trainer(std::unique_ptr<Communicator> communicator, std::unique_ptr<Device> device, uint64_t seed)
    : communicator_(std::move(communicator)), device_(std::move(device)), firstSeed_(seed) {}

Executor &Trainer::executor() {
  if (executor_ == nullptr)
    throw Error("the trainer has no program yet");
  return *executor_;
}

State &Trainer::state() {
  executor();
  return *state_;
}

const Manifest &Trainer::manifest() { return executor().manifest(); }

void Trainer::use(const std::shared_ptr<const Program> &program) {
  const Manifest &manifest = program->manifest();
  if (manifest.mesh.ranks != communicator_->size())
    throw Error("the program was compiled for ", manifest.mesh.ranks, " ranks, but the job has ",
                communicator_->size());
  if (!state_) {
    state_ = std::make_unique<State>(*program, *device_, communicator_->rank());
    state_->seed = firstSeed_;
  }
  std::unique_ptr<Executor> &executor = executors_[manifest.hash];
  if (!executor)
    executor = std::make_unique<Executor>(program, *state_, *device_, *communicator_, counters_);
  executor_ = executor.get();
}

int64_t Trainer::agreeOn(Intent intent, const std::function<void()> &prepare) {
  if (intent.error.empty())
    intent.error = errorOf([&] {
      intent.facts["the program (the model, its mode, what is frozen, the batch's shape or an option)"] =
          manifest().hash;
      intent.facts["the number of steps so far"] = concat(state_->step);
      prepare();
    });
  return agree(*communicator_, intent);
}

void Trainer::prepareMemory() {
  if (!std::exchange(isStateRegistered_, true))
    for (const Store store : kStores)
      communicator_->registerMemory(state_->memory(store));
  if (const int64_t bytes = manifest().arenaBytes; !arena_ || std::ssize(arena_->bytes()) < bytes) {
    if (arena_)
      communicator_->unregisterMemory(*arena_);
    arena_.reset();
    std::unique_ptr<Memory> arena;
    runTogether(*communicator_, "allocating the arena", [&] {
      arena = device_->reserve(bytes);
      arena->commit(0, bytes);
    });
    arena_ = std::move(arena);
    communicator_->registerMemory(*arena_);
  }
}

std::map<std::string, double> Trainer::step(std::span<const Batch> batches, std::span<const GroupSettings> groups,
                                            const std::string &refusal) {
  Intent intent{.call = "step", .error = refusal, .count = std::ssize(batches)};
  for (size_t number = 0; number < groups.size(); ++number)
    intent.facts[concat("the settings of optimizer group ", number)] = describe(groups[number]);
  std::vector<BoundBatch> bound;
  const int64_t microBatches = agreeOn(std::move(intent), [&] {
    if (groups.size() != manifest().groups.size())
      throw Error("the program has ", manifest().groups.size(), " optimizer groups, but the step has settings for ",
                  groups.size());
    for (const Batch &batch : batches)
      bound.push_back(bindBatch(manifest(), batch));
    for (const ParameterInfo &parameter : manifest().parameters)
      if (parameter.trained)
        state_->makeTrainable(parameter.segment);
  });
  if (microBatches == 0)
    throw AgreedError("no rank has a batch for this step");
  prepareMemory();

  // A rank whose compute fails still takes part in every collective, and tells the others before the update.
  std::string error;
  for (int64_t number = 0; number < microBatches; ++number) {
    const bool hasBatch = error.empty() && number < std::ssize(bound);
    const uint64_t seed = mix({state_->seed, static_cast<uint64_t>(state_->step),
                               static_cast<uint64_t>(communicator_->rank()), static_cast<uint64_t>(number)});
    error +=
        errorOf([&] { executor_->runMicroBatch(*arena_, hasBatch ? &bound[number] : nullptr, number == 0, seed); });
  }
  agree(*communicator_, {.call = "the update", .error = error});
  std::map<std::string, double> reports = executor_->runUpdate(*arena_, groups);
  ++state_->step;
  return reports;
}

void Trainer::gatherWeights(const TensorSink &sink) {
  agreeOn({.call = "state_dict"}, [] {});
  prepareMemory();
  std::string error = errorOf([&] { executor_->runGatherWeights(*arena_, sink); });
  for (const State::Buffer &buffer : state_->buffers()) {
    if (buffer.info.valueOffset)
      continue;
    const std::string value = fromRankZero(*communicator_, bytesOf(buffer.tensor.cpu()));
    if (error.empty())
      error = errorOf([&] { sink(buffer.info, std::as_bytes(std::span(value))); });
  }
  agree(*communicator_, {.call = "the end of state_dict", .error = error});
}

void Trainer::gatherOptimizerState(const StatePlaces &places) {
  agreeOn({.call = "optimizer_state_dict"}, [] {});
  prepareMemory();
  agree(*communicator_, {.call = "the end of optimizer_state_dict",
                         .error = errorOf([&] { executor_->runGatherOptimizerState(*arena_, places); })});
}

} // namespace fsdpc
