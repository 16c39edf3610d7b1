#include "runtime/exec/Trainer.h"

#include "runtime/program/Facts.h"
#include "runtime/support/Error.h"
#include "runtime/support/Hash.h"

#include <iomanip>

namespace fsdpc {
namespace {

std::vector<Fact> factsOf(const StepSettings &settings) {
  const std::optional<double> norm = settings.guard.maxGradNorm;
  std::vector<Fact> facts = {{"max_grad_norm", norm ? concat(std::setprecision(17), *norm) : "None"},
                             {"skip_nonfinite", settings.guard.skipNonfinite ? "True" : "False"}};
  for (size_t number = 0; number < settings.groups.size(); ++number)
    for (const auto &[name, value] : settings.groups[number].describe())
      facts.push_back({concat("the settings of optimizer group ", number, " (", name, ")"), value});
  return facts;
}

} // namespace

/// The buffers that programs write, as they were when it was made.
class Trainer::BufferBackup {
public:
  explicit BufferBackup(const State &state) {
    for (const auto &[info, tensor] : state.buffers())
      if (info.written)
        copies_.emplace_back(tensor, tensor.clone());
  }

  void restore() const {
    for (const auto &[tensor, copy] : copies_)
      tensor.copy_(copy);
  }

private:
  std::vector<std::pair<at::Tensor, at::Tensor>> copies_;
};

Trainer::Trainer(std::unique_ptr<Communicator> communicator, std::unique_ptr<Device> device, uint64_t seed)
    : communicator_(std::move(communicator)), device_(std::move(device)), firstSeed_(seed) {}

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
  (manifest.isEvaluation ? evaluator_ : executor_) = executor.get();
}

int64_t Trainer::agreeOn(const Executor *executor, Intent intent, const std::function<void()> &prepare) {
  if (intent.error.empty())
    intent.error = errorOf([&] {
      if (executor == nullptr)
        throw Error("the trainer has no program for ", intent.call, " yet");
      intent.facts.push_back({"the program, perhaps because of an option of the compiler", executor->manifest().hash});
      intent.facts.push_back({"the number of steps so far", concat(state_->step)});
      intent.details = [executor] { return factsOf(executor->program()); };
      prepare();
    });
  return agree(*communicator_, intent);
}

void Trainer::prepareMemory(const Executor &executor) {
  if (!std::exchange(isStateRegistered_, true))
    for (const Store store : kStores)
      communicator_->registerMemory(state_->memory(store));
  if (const int64_t bytes = executor.manifest().arenaBytes; !arena_ || std::ssize(arena_->bytes()) < bytes) {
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

void Trainer::runMicroBatches(Executor &executor, int64_t rounds, int64_t count,
                              const std::function<BoundBatch(int64_t)> &batchAt, const BufferBackup &backup) {
  prepareMemory(executor);
  // A rank that fails still takes part in every collective, and tells the others at the end.
  std::string error;
  for (int64_t number = 0; number < rounds; ++number) {
    std::optional<BoundBatch> batch;
    if (error.empty() && number < count)
      error = errorOf([&] { batch = batchAt(number); });
    const uint64_t seed = mix({state_->seed, static_cast<uint64_t>(state_->step),
                               static_cast<uint64_t>(communicator_->rank()), static_cast<uint64_t>(number)});
    error += errorOf([&] { executor.runMicroBatch(*arena_, batch ? &*batch : nullptr, number == 0, seed); });
  }
  try {
    agree(*communicator_, {.call = "the update", .error = error});
  } catch (const AgreedError &) {
    backup.restore();
    throw;
  }
}

Reports Trainer::step(std::span<const Batch> batches, const StepSettings &settings, const std::string &refusal) {
  std::vector<BoundBatch> bound;
  std::unique_ptr<Optimizer> optimizer;
  std::unique_ptr<BufferBackup> backup;
  const int64_t rounds =
      agreeOn({.call = "step", .error = refusal, .facts = factsOf(settings), .count = std::ssize(batches)}, [&] {
        optimizer = std::make_unique<Optimizer>(manifest(), settings, *state_, *device_);
        for (const Batch &batch : batches)
          bound.push_back(bindBatch(manifest(), batch));
        optimizer->prepare();
        device_->runProgram([&] { backup = std::make_unique<BufferBackup>(*state_); });
      });
  if (rounds == 0)
    throw AgreedError("no rank has a batch for this step");
  runMicroBatches(*executor_, rounds, std::ssize(bound), [&](int64_t number) { return bound[number]; }, *backup);

  const bool hasBadLoss =
      settings.guard.skipNonfinite &&
      agree(*communicator_, {.call = "the update", .count = executor_->isLossFinite() ? 0 : 1}) != 0;
  if (hasBadLoss)
    optimizer->skip();
  Reports reports = executor_->runUpdate(*arena_, optimizer.get());
  const bool isSkipped = hasBadLoss || (settings.guard.skipNonfinite && !std::isfinite(reports["grad_norm"]));
  if (isSkipped)
    backup->restore();
  else
    optimizer->finish();
  reports["skipped"] = isSkipped ? 1 : 0;
  ++state_->step;
  return reports;
}

Reports Trainer::evaluate(int64_t count, const std::function<Batch(int64_t)> &batchAt, const std::string &refusal) {
  std::unique_ptr<BufferBackup> backup;
  const int64_t rounds = agreeOn(evaluator_, {.call = "evaluate", .error = refusal, .count = count},
                                 [&] { backup = std::make_unique<BufferBackup>(*state_); });
  if (rounds == 0)
    throw AgreedError("no rank has a batch to evaluate");
  runMicroBatches(
      *evaluator_, rounds, count, [&](int64_t number) { return bindBatch(evaluator_->manifest(), batchAt(number)); },
      *backup);
  return evaluator_->runUpdate(*arena_, nullptr);
}

void Trainer::gatherWeights(const TensorSink &sink) {
  agreeOn({.call = "state_dict"}, [] {});
  prepareMemory(*executor_);
  std::string error = errorOf([&] { executor_->runGatherWeights(*arena_, sink); });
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
  agree(*communicator_, {.call = "the end of optimizer_state_dict",
                         .error = errorOf([&] { executor_->runGatherOptimizerState(*arena_, places); })});
}

} // namespace fsdpc
