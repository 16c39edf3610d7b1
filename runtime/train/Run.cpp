#include "runtime/train/Run.h"

#include "runtime/checkpoint/Resume.h"
#include "runtime/checkpoint/Saver.h"
#include "runtime/checkpoint/Weights.h"
#include "runtime/data/Loader.h"
#include "runtime/support/Error.h"
#include "runtime/train/Groups.h"
#include "runtime/train/Inputs.h"
#include "runtime/train/Outputs.h"
#include "runtime/train/Progress.h"
#include "runtime/train/Signals.h"
#include "runtime/train/Validation.h"

#include <ATen/Parallel.h>

#include <iostream>

namespace fsdpc {
namespace {

/// A GPU gives times as float32 from an origin that moves only while no stamp is held, so they would grow coarse.
constexpr int64_t kMaxStepsWithoutWait = 1000;

FreezeSchedule scheduleOf(const Programs &programs) {
  FreezeSchedule schedule;
  for (const auto &program : programs) {
    std::vector<std::string> &untrained = schedule[program->manifest().firstStep];
    for (const ParameterInfo &parameter : program->manifest().parameters)
      if (!parameter.trained && parameter.isSaved())
        untrained.push_back(parameter.name());
  }
  return schedule;
}

class Run {
public:
  Run(Trainer &trainer, Programs programs, const Options &options)
      : trainer_(trainer), communicator_(trainer.communicator()), programs_(std::move(programs)), options_(options),
        isLeader_(communicator_.rank() == 0), frozenModels_(frozenModelsOf(programs_.front()->manifest())),
        groups_(programs_), recipe_{{}, programs_.front()->manifest().settings.guard},
        progress_(options.steps, options.logEvery) {
    if (programs_.size() > 1 && programs_.back()->manifest().isEvaluation) {
      evaluation_ = programs_.back();
      programs_.pop_back();
    }
  }

  void start() {
    runTogether(communicator_, "starting", [&] {
      trainer_.offloadTo(options_.offloadFolder);
      // Each is loaded now, so that none can fail in the middle of the run.
      for (const auto &program : programs_)
        trainer_.use(program);
      // Until the first step, the state stays in the places of the first.
      trainer_.use(programs_.front());
      if (isLeader_ && !options_.checkpointFolder.empty())
        saver_.claim(options_.checkpointFolder);
      if (isLeader_)
        checkOutputs(options_, trainer_.state(), frozenModels_.size() > options_.frozenWeights.size());
    });
    const std::optional<CheckpointIndex> resumed = options_.checkpointFolder.empty() ? std::nullopt : resume();
    runTogether(communicator_, "starting", [&] {
      readWeights(resumed.has_value());
      applyFlags();
      openData(resumed ? resumed->data : std::nullopt);
    });
    if (!options_.checkpointFolder.empty())
      inputs_ = identifyInputs(trainer_, *loader_, options_, resumed ? &*resumed : nullptr);
    runTogether(communicator_, "starting", [&] {
      loader_->check(data_.position, data_.position + ((options_.steps - trainer_.state().step) * data_.globalBatch));
      openValidation();
      if (isLeader_ && !options_.metrics.empty())
        metrics_ = File::openForAppending(options_.metrics);
    });
    if (isLeader_)
      announce();
  }

  void train() {
    if (validation_ && trainer_.state().step == options_.steps)
      validate();
    constexpr int64_t kWarmUpSteps = 2;
    const int64_t unprofiled = std::min(trainer_.state().step + kWarmUpSteps, options_.steps - 1);
    while (trainer_.state().step < options_.steps && signal_ == 0) {
      if (trainer_.state().step == unprofiled && (options_.showsProfile || !options_.trace.empty()))
        trainer_.startProfile();
      Queued latest = stepBehindUnreported();
      const bool isLast = latest.record.step == options_.steps;
      // A signal may have reached only one rank.
      signal_ = agree(communicator_, {.call = "the end of a step", .count = isLast ? 0 : StopSignals::first()}).count;
      // Unless this step's state is needed, the device gets the next step before the host waits for this one.
      const bool isNeeded = isLast || signal_ != 0 || isSaveDue(latest.record) || isValidationDue(latest.record);
      if (isNeeded || trainer_.device().isHost() || latest.record.step % kMaxStepsWithoutWait == 0)
        conclude(latest);
      else
        unreported_ = std::move(latest);
    }
    progress_.endLine();
    if (const std::unique_ptr<Profile> profile = trainer_.endProfile())
      keepFirstError([&] { report(*profile); });
  }

  int finish() {
    // Where a checkpoint holds an interrupted run, the weights file stays the sign of a finished one.
    const bool isInCheckpoint = signal_ != 0 && !options_.checkpointFolder.empty() && lateError_.empty();
    if (isLeader_ && signal_ != 0)
      std::cout << "stopped by a signal after step " << trainer_.state().step
                << (isInCheckpoint ? "; the same command resumes from the checkpoint\n" : "\n") << std::flush;
    if (!options_.saveWeights.empty() && !isInCheckpoint) {
      requireFinite("the weights are");
      saveWeights(trainer_, options_.saveWeights);
      if (isLeader_)
        std::cout << "saved the weights to " << options_.saveWeights.string() << '\n' << std::flush;
    }
    agree(communicator_, {.call = "the end of training", .error = lateError_.empty() ? metricsError_ : lateError_});
    return signal_ == 0 ? 0 : kSignalStatus + static_cast<int>(signal_);
  }

private:
  /// A step that the device may still be working on.
  struct Queued {
    /// Without what only the step's end can tell.
    StepRecord record;
    /// On the device's clock. They can be read once `end` has passed.
    std::function<double()> startSeconds;
    std::function<double()> endSeconds;
    Event end;
  };

  bool isSaveDue(const StepRecord &record) const {
    return !options_.checkpointFolder.empty() && options_.checkpointEvery != 0 &&
           record.step % options_.checkpointEvery == 0;
  }

  bool isValidationDue(const StepRecord &record) const {
    return validation_ && options_.validateEvery != 0 && record.step % options_.validateEvery == 0;
  }

  /// Queues the next step. The one before is concluded even if that fails, and its own error comes first.
  Queued stepBehindUnreported() {
    const std::optional<Queued> before = std::exchange(unreported_, std::nullopt);
    Queued next;
    std::exception_ptr failure;
    try {
      next = step();
    } catch (...) {
      failure = std::current_exception();
    }
    if (before)
      conclude(*before);
    if (failure)
      std::rethrow_exception(failure);
    return next;
  }

  /// Waits for a step, reports it, and saves and validates if that is due.
  void conclude(const Queued &queued) {
    StepRecord record = awaited(queued);
    const bool isLast = record.step == options_.steps;
    const bool isEnding = isLast || signal_ != 0;
    const bool hasDiverged = !std::isfinite(record.gradNorm) && !record.isSkipped;
    if (isLeader_)
      show(record);
    if (!hasDiverged && !isEnding && isSaveDue(record))
      save(/*inBackground=*/true);
    // A failure in either of these must not cost the weights too.
    if (!options_.checkpointFolder.empty() && !hasDiverged && isEnding)
      keepFirstError([&] { save(/*inBackground=*/false); });
    if (validation_ && !hasDiverged && signal_ == 0 && (isLast || isValidationDue(record)))
      keepFirstError([&] { record.validation = validate(); });
    if (isLeader_)
      log(record);
    if (hasDiverged)
      throw AgreedError("the gradient of step ", record.step, " is not finite, and its loss is ", record.scores.loss,
                        ". Nothing more is saved. Lower --lr, or have --skip-nonfinite skip such steps");
  }

  /// For what fails on all ranks, but should end the run only once its weights are safe.
  void keepFirstError(const std::function<void()> &work) {
    const std::string error = errorOf(work);
    if (isLeader_ && !error.empty() && trainer_.state().step < options_.steps)
      progress_.warn(error);
    if (lateError_.empty())
      lateError_ = error;
  }

  void report(const Profile &profile) {
    if (isLeader_ && options_.showsProfile)
      std::cout << "on rank 0, " << profile.table();
    const std::string trace = options_.trace.empty() ? "" : profile.trace(communicator_);
    if (isLeader_ && !trace.empty())
      writeWholeFile(options_.trace, trace);
  }

  void requireFinite(const char *what) {
    runTogether(communicator_, "checking the state", [&] {
      if (const std::string tensor = trainer_.state().findNonfinite(); !tensor.empty())
        throw Error(tensor, " is not finite after step ", trainer_.state().step, ", so ", what, " not saved");
    });
  }

  void save(bool inBackground) {
    requireFinite("the checkpoint is");
    saver_.save(trainer_, {.runFolder = options_.checkpointFolder,
                           .groups = groups_.forCheckpoint(trainer_.state().settings),
                           .keep = options_.checkpointKeep,
                           .inBackground = inBackground,
                           .data = data_,
                           .recipe = recipe_,
                           .freezeSchedule = scheduleOf(programs_),
                           .inputs = inputs_});
  }

  std::optional<CheckpointIndex> resume() {
    const auto warn = [&](const std::string &warning) {
      std::cerr << (isLeader_ ? concat("warning: ", warning, "\n") : "");
    };
    const std::optional<FoundCheckpoint> found =
        findCheckpoint(trainer_, options_.checkpointFolder, std::nullopt, groups_.forCheckpoint({}), warn);
    if (!found)
      return std::nullopt;
    const CheckpointReader &checkpoint = found->reader;
    const CheckpointIndex &index = checkpoint.index();
    if (index.step > options_.steps)
      throw AgreedError(checkpoint.folder().string(), " is already past step ", options_.steps,
                        "; --steps is the total");
    if (!index.freezeSchedule.empty() && index.freezeSchedule != scheduleOf(programs_))
      warn("the checkpoint was trained under another freeze schedule; this executable's holds from here on");
    if (std::ranges::any_of(index.parameters, &SavedParameter::isOmitted))
      runTogether(communicator_, "starting", [&] {
        if (options_.weights.empty())
          throw Error(checkpoint.folder().string(), " holds only what was trained, so --weights is required");
        loadWeights(trainer_, weightsRequestFor(options_, ""));
      });
    groups_.resume(index.groups);
    // The state goes straight to the places that have room for it.
    useProgramAfter(index.step);
    restore(trainer_, checkpoint);
    saver_.continueFrom(*found);
    recipe_ = index.recipe.value_or(recipe_);
    if (isLeader_)
      std::cout << "resuming after step " << trainer_.state().step << " from " << checkpoint.folder().string() << '\n';
    return index;
  }

  void readWeights(bool isResumed) {
    if (!isResumed && options_.weights.empty())
      throw Error(options_.checkpointFolder.string(), " has no checkpoint to resume from, so --weights is required");
    if (!isResumed)
      loadWeights(trainer_, weightsRequestFor(options_, ""));
    for (const std::string &name : frozenModels_) {
      const WeightsRequest request = weightsRequestFor(options_, name);
      if (request.paths.empty())
        throw Error("checkpoints do not hold the frozen model '", name,
                    "', so --weights or --frozen-weights is required");
      loadWeights(trainer_, request);
    }
  }

  void applyFlags() {
    for (const auto &[key, value] : options_.settings)
      groups_.set(key, value);
    trainer_.state().settings.setAll(groups_.initial());
    if (options_.maxGradNorm)
      recipe_.guard.maxGradNorm = *options_.maxGradNorm > 0 ? options_.maxGradNorm : std::nullopt;
    recipe_.guard.skipNonfinite = options_.skipNonfinite.value_or(recipe_.guard.skipNonfinite);
    LrSchedule &schedule = recipe_.schedule;
    schedule = {options_.decay.value_or(schedule.decay), options_.warmupSteps.value_or(schedule.warmupSteps),
                options_.scheduleSteps ? options_.scheduleSteps : schedule.steps,
                options_.minLrRatio.value_or(schedule.minRatio)};
    if (schedule.decay == "constant" && (options_.scheduleSteps || options_.minLrRatio))
      throw Error("--schedule-steps and --min-lr-ratio need --schedule cosine or linear");
    if (!schedule.isConstant())
      groups_.checkSchedulable();
    trainer_.state().seed = options_.seed.value_or(trainer_.state().seed);
  }

  void openValidation() {
    if (options_.validationData.empty())
      return;
    if (!evaluation_)
      throw Error("--validation-data needs a graph for evaluation, and the model was exported without one");
    trainer_.use(evaluation_);
    validation_ =
        std::make_unique<Validation>(trainer_, evaluation_->manifest(), options_.validationData,
                                     options_.validationSamples, TokenBits{options_.tokenBits, /*isOfThisFile=*/false});
  }

  void openData(const std::optional<DataPosition> &resumed) {
    const State &state = trainer_.state();
    data_ = resumed.value_or(DataPosition{});
    data_.shuffle = options_.shuffle.value_or(data_.shuffle);
    const Loader::Options dealing{trainer_.manifest().mesh.dealingPositionOf(communicator_.rank()),
                                  communicator_.size(), options_.globalBatch.value_or(data_.globalBatch),
                                  data_.shuffle ? std::optional(state.seed) : std::nullopt};
    loader_ = std::make_unique<Loader>(Dataset::open(options_.data, trainer_.manifest(), {options_.tokenBits}),
                                       trainer_.manifest(), dealing);
    data_.samples = loader_->samples();
    data_.globalBatch = loader_->globalBatch();
    // A checkpoint from Python has steps, but no place in the data.
    if (!resumed)
      data_.position = state.step * data_.globalBatch;
  }

  void announce() {
    int64_t parameters = 0;
    for (const ParameterInfo &parameter : trainer_.state().parameters())
      parameters += parameter.isSaved() ? parameter.dequantized().elements() : 0;
    const Device &device = trainer_.device();
    std::cout << "training " << parameters << " parameters on " << communicator_.size() << " rank(s) of "
              << (device.torchDevice().is_cpu() ? concat(at::get_num_threads(), " thread(s)") : device.name()) << "; "
              << data_.globalBatch << " of " << data_.samples << " samples in a step\n"
              << std::flush;
  }

  void useProgramAfter(int64_t step) {
    const auto isDue = [&](const auto &program) { return program->manifest().firstStep <= step + 1; };
    trainer_.use(*std::prev(std::ranges::partition_point(programs_, isDue)));
  }

  Queued step() {
    Stream &stream = trainer_.device().computeStream();
    const std::function<double()> start = stream.stamp();
    useProgramAfter(trainer_.state().step);
    std::vector<Batch> batches;
    const std::string refusal = errorOf([&] { batches = loader_->batchesAt(data_.position); });
    const StepSettings settings{groups_.forStep(recipe_.schedule.factorAfter(trainer_.state().step, options_.steps)),
                                recipe_.guard};
    const int64_t replayed = trainer_.counters().replayedSteps;
    trainer_.step(batches, settings, refusal);
    data_.position += data_.globalBatch;
    return {{.step = trainer_.state().step,
             .scores = {},
             .isReplayed = trainer_.counters().replayedSteps > replayed,
             .lr = firstLrOf(trainer_.state().settings.over(groups_.initial())),
             .tokens = data_.globalBatch * loader_->tokensPerSample()},
            start,
            stream.stamp(),
            stream.record()};
  }

  StepRecord awaited(const Queued &queued) {
    StepRecord record = queued.record;
    const Reports reports = trainer_.reportsOf(record.step);
    trainer_.takeWarnings();
    trainer_.device().computeStream().synchronize(queued.end);
    record.scores = Scores::of(reports);
    record.gradNorm = reports.at("grad_norm");
    record.isSkipped = reports.at("skipped") != 0;
    record.seconds = queued.endSeconds() - queued.startSeconds();
    record.peakBytes = isLeader_ ? trainer_.device().peakBytes() : 0;
    return record;
  }

  Scores validate() {
    const Scores scores = Scores::of(validation_->run());
    if (isLeader_)
      progress_.showValidation(trainer_.state().step, scores);
    return scores;
  }

  void show(const StepRecord &record) {
    progress_.show(record);
    if (record.isSkipped)
      progress_.warn(concat("step ", record.step, " is skipped: its loss or gradient is not finite"));
    else if (!std::isfinite(record.scores.loss) && std::isfinite(record.gradNorm))
      progress_.warn(concat("the loss of step ", record.step, " is not finite, though its gradient is"));
  }

  /// Metrics that cannot be written fail the run, but only once its weights are safe.
  void log(const StepRecord &record) {
    if (!metrics_ || !metricsError_.empty())
      return;
    metricsError_ = errorOf([&] { appendMetrics(*metrics_, record); });
    if (!metricsError_.empty())
      progress_.warn(metricsError_ + "; training goes on without metrics");
  }

  Trainer &trainer_;
  Communicator &communicator_;
  /// Those that train.
  Programs programs_;
  std::shared_ptr<const Program> evaluation_;
  const Options &options_;
  bool isLeader_;
  std::set<std::string> frozenModels_;
  Groups groups_;
  Recipe recipe_;
  Progress progress_;
  std::unique_ptr<Loader> loader_;
  std::unique_ptr<Validation> validation_;
  /// Only rank 0 has them.
  InputDigests inputs_;
  DataPosition data_;
  Saver saver_;
  std::optional<File> metrics_;
  std::string metricsError_;
  std::string lateError_;
  std::optional<Queued> unreported_;
  /// That which stops the run, as all ranks have agreed; or 0.
  int64_t signal_ = 0;
};

} // namespace

int runTraining(Trainer &trainer, const Programs &programs, const Options &options) {
  Run run(trainer, programs, options);
  run.start();
  // Until here there was nothing to save, so a signal ended the process at once.
  const StopSignals signals;
  run.train();
  return run.finish();
}

} // namespace fsdpc
