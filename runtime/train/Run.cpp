#include "runtime/train/Run.h"

#include "runtime/checkpoint/Resume.h"
#include "runtime/checkpoint/RunFolder.h"
#include "runtime/checkpoint/Saver.h"
#include "runtime/io/Loader.h"
#include "runtime/io/Weights.h"
#include "runtime/support/Error.h"
#include "runtime/train/Progress.h"

#include <ATen/Parallel.h>

#include <iostream>

namespace fs = std::filesystem;

namespace fsdpc {
namespace {

bool isSameFile(const fs::path &a, const fs::path &b) {
  std::error_code ignored;
  return !a.empty() && !b.empty() &&
         fs::weakly_canonical(fs::absolute(a), ignored) == fs::weakly_canonical(fs::absolute(b), ignored);
}

/// Refuses outputs that would destroy an input, or fail only when the run is over.
void checkOutputs(const Options &options) {
  for (const fs::path &other : {options.weights, options.data, options.saveWeights})
    if (isSameFile(options.metrics, other))
      throw Error("--metrics would write into ", options.metrics.string(), ", which another flag names too");
  if (isSameFile(options.saveWeights, options.data))
    throw Error("--save-weights would overwrite the data, ", options.data.string());
  if (!options.checkpointFolder.empty()) {
    prepareRunFolder(options.checkpointFolder);
    const AtomicFile probe(options.checkpointFolder / "probe");
  }
  if (!options.saveWeights.empty())
    const AtomicFile probe(options.saveWeights);
}

std::vector<SavedGroup> groupsOf(const Manifest &manifest) {
  std::vector<SavedGroup> groups;
  groups.reserve(manifest.groups.size());
  for (const GroupSettings &settings : manifest.groups)
    groups.push_back({settings, {}});
  for (const ParameterInfo &parameter : manifest.parameters)
    if (parameter.group)
      groups[*parameter.group].parameters.push_back(parameter.name());
  return groups;
}

FreezeSchedule scheduleOf(const Programs &programs) {
  FreezeSchedule schedule;
  for (const auto &program : programs) {
    std::vector<std::string> &untrained = schedule[program->manifest().firstStep];
    for (const ParameterInfo &parameter : program->manifest().parameters)
      if (!parameter.trained)
        untrained.push_back(parameter.name());
  }
  return schedule;
}

class Run {
public:
  Run(Trainer &trainer, const Programs &programs, const Options &options)
      : trainer_(trainer), communicator_(trainer.communicator()), programs_(programs), options_(options),
        isLeader_(communicator_.rank() == 0), groups_(groupsOf(programs.front()->manifest())) {}

  void start() {
    runTogether(communicator_, "starting", [&] {
      // Each is loaded now, so that none can fail in the middle of the run.
      for (const auto &program : programs_)
        trainer_.use(program);
      if (isLeader_)
        checkOutputs(options_);
    });
    const bool isResumed = !options_.checkpointFolder.empty() && resume();
    runTogether(communicator_, "starting", [&] {
      if (!isResumed && options_.weights.empty())
        throw Error(options_.checkpointFolder.string(), " has no checkpoint to resume from, so --weights is required");
      if (!isResumed)
        loadWeights(trainer_.state(), options_.weights, options_.allowUnusedWeights);
      applyFlags();
      openData();
      if (isLeader_ && !options_.metrics.empty())
        metrics_ = File::openForAppending(options_.metrics);
    });
    if (isLeader_)
      announce();
  }

  void train() {
    Progress progress(options_.steps, options_.logEvery);
    while (trainer_.state().step < options_.steps) {
      const StepRecord record = step();
      if (isLeader_) {
        progress.show(record);
        log(record);
      }
      if (options_.checkpointEvery != 0 && record.step % options_.checkpointEvery == 0 && record.step < options_.steps)
        save(/*inBackground=*/true);
      // A failure here must not cost the weights too.
      if (!options_.checkpointFolder.empty() && record.step == options_.steps)
        lastSaveError_ = errorOf([&] { save(/*inBackground=*/false); });
    }
  }

  void finish() {
    if (!options_.saveWeights.empty()) {
      saveWeights(trainer_, options_.saveWeights);
      if (isLeader_)
        std::cout << "saved the weights to " << options_.saveWeights.string() << '\n';
    }
    agree(communicator_,
          {.call = "the end of training", .error = lastSaveError_.empty() ? metricsError_ : lastSaveError_});
  }

private:
  void save(bool inBackground) {
    saver_.save(trainer_, {.runFolder = options_.checkpointFolder,
                           .groups = groups_,
                           .keep = options_.checkpointKeep,
                           .inBackground = inBackground,
                           .data = data_,
                           .freezeSchedule = scheduleOf(programs_)});
  }

  bool resume() {
    const auto warn = [&](const std::string &warning) {
      std::cerr << (isLeader_ ? concat("warning: ", warning, "\n") : "");
    };
    const std::optional<CheckpointReader> checkpoint =
        findCheckpoint(trainer_, options_.checkpointFolder, std::nullopt, groups_, warn);
    if (!checkpoint)
      return false;
    const CheckpointIndex &index = checkpoint->index();
    if (index.step > options_.steps)
      throw AgreedError(checkpoint->folder().string(), " is already past step ", options_.steps,
                        "; --steps is the total");
    if (!index.freezeSchedule.empty() && index.freezeSchedule != scheduleOf(programs_))
      warn("the checkpoint was trained under another freeze schedule; this executable's holds from here on");
    restore(trainer_, *checkpoint);
    groups_ = index.groups;
    resumedData_ = index.data;
    if (isLeader_)
      std::cout << "resuming after step " << trainer_.state().step << " from " << checkpoint->folder().string() << '\n';
    return true;
  }

  void applyFlags() {
    for (SavedGroup &group : groups_) {
      for (const auto &[setting, value] : options_.settings)
        group.settings.*setting = value;
      settings_.push_back(group.settings);
    }
    trainer_.state().seed = options_.seed.value_or(trainer_.state().seed);
  }

  void openData() {
    const State &state = trainer_.state();
    data_ = resumedData_.value_or(DataPosition{});
    data_.shuffle = options_.shuffle.value_or(data_.shuffle);
    const Loader::Options dealing{communicator_.rank(), communicator_.size(),
                                  options_.globalBatch.value_or(data_.globalBatch),
                                  data_.shuffle ? std::optional(state.seed) : std::nullopt};
    loader_ = std::make_unique<Loader>(Dataset::open(options_.data, trainer_.manifest()), trainer_.manifest(), dealing);
    if (isLeader_ && resumedData_ && data_.samples != loader_->samples())
      std::cerr << concat("warning: ", options_.data.string(), " has ", loader_->samples(),
                          " samples, but the checkpoint's data had ", data_.samples, "\n");
    data_.samples = loader_->samples();
    data_.globalBatch = loader_->globalBatch();
    // A checkpoint from Python has steps, but no place in the data.
    if (!resumedData_)
      data_.position = state.step * data_.globalBatch;
    loader_->check(data_.position, data_.position + ((options_.steps - state.step) * data_.globalBatch));
  }

  void announce() {
    int64_t parameters = 0;
    for (const ParameterInfo &parameter : trainer_.state().parameters())
      parameters += parameter.elements();
    std::cout << "training " << parameters << " parameters on " << communicator_.size() << " rank(s) of "
              << at::get_num_threads() << " thread(s); " << data_.globalBatch << " of " << data_.samples
              << " samples in a step\n"
              << std::flush;
  }

  StepRecord step() {
    const auto start = std::chrono::steady_clock::now();
    const auto isDue = [&](const auto &program) { return program->manifest().firstStep <= trainer_.state().step + 1; };
    trainer_.use(*std::prev(std::ranges::partition_point(programs_, isDue)));
    std::vector<Batch> batches;
    const std::string refusal = errorOf([&] { batches = loader_->batchesAt(data_.position); });
    std::map<std::string, double> reports = trainer_.step(batches, settings_, refusal);
    data_.position += data_.globalBatch;
    return {.step = trainer_.state().step,
            .loss = reports["loss"],
            .gradNorm = reports["grad_norm"],
            .lr = settings_.empty() ? 0 : settings_.front().lr,
            .seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count(),
            .tokens = data_.globalBatch * loader_->tokensPerSample(),
            .peakBytes = isLeader_ ? peakResidentBytes() : 0};
  }

  /// Metrics that cannot be written fail the run, but only once its weights are safe.
  void log(const StepRecord &record) {
    if (!metrics_ || !metricsError_.empty())
      return;
    metricsError_ = errorOf([&] { appendMetrics(*metrics_, record); });
    if (!metricsError_.empty())
      std::cerr << "warning: " << metricsError_ << "; training goes on without metrics\n";
  }

  Trainer &trainer_;
  Communicator &communicator_;
  const Programs &programs_;
  const Options &options_;
  bool isLeader_;
  std::vector<SavedGroup> groups_;
  std::vector<GroupSettings> settings_;
  std::unique_ptr<Loader> loader_;
  std::optional<DataPosition> resumedData_;
  DataPosition data_;
  Saver saver_;
  std::optional<File> metrics_;
  std::string metricsError_;
  std::string lastSaveError_;
};

} // namespace

void runTraining(Trainer &trainer, const Programs &programs, const Options &options) {
  Run run(trainer, programs, options);
  run.start();
  run.train();
  run.finish();
}

} // namespace fsdpc
