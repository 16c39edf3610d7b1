// What a training executable does.

#include <fsdpc/train.h>

#include "runtime/comm/SharedMemoryCommunicator.h"
#include "runtime/cpu/CpuDevice.h"
#include "runtime/io/Loader.h"
#include "runtime/io/Weights.h"
#include "runtime/support/Error.h"
#include "runtime/train/Launcher.h"
#include "runtime/train/Options.h"
#include "runtime/train/Progress.h"

#include <ATen/Parallel.h>

#include <csignal>
#include <iostream>

namespace fsdpc {
namespace {

/// Refuses outputs that would destroy an input, or fail only when the run is over.
void checkOutputs(const Options &options) {
  const auto isSame = [](const std::filesystem::path &a, const std::filesystem::path &b) {
    std::error_code ignored;
    return !a.empty() && !b.empty() &&
           std::filesystem::weakly_canonical(std::filesystem::absolute(a), ignored) ==
               std::filesystem::weakly_canonical(std::filesystem::absolute(b), ignored);
  };
  if (isSame(options.metrics, options.weights) || isSame(options.metrics, options.data) ||
      isSame(options.metrics, options.saveWeights))
    throw Error("--metrics would write into ", options.metrics.string(), ", which another flag names too");
  if (isSame(options.saveWeights, options.data))
    throw Error("--save-weights would overwrite the data, ", options.data.string());
  if (!options.saveWeights.empty())
    const AtomicFile probe(options.saveWeights);
}

/// One rank's run.
class Run {
public:
  Run(const Options &options, Trainer &trainer)
      : options_(options), trainer_(trainer), isLeader_(trainer.communicator().rank() == 0) {}

  void prepare(const std::shared_ptr<const Program> &program) {
    Communicator &communicator = trainer_.communicator();
    trainer_.use(program);
    if (isLeader_)
      checkOutputs(options_);
    loadWeights(trainer_.state(), options_.weights, options_.allowUnusedWeights);
    const auto shuffleSeed = options_.shuffle ? std::optional(options_.seed) : std::nullopt;
    loader_ = std::make_unique<Loader>(
        Dataset::open(options_.data, program->manifest()), program->manifest(),
        Loader::Options{communicator.rank(), communicator.size(), options_.globalBatch, shuffleSeed});
    loader_->check(0, options_.steps * loader_->globalBatch());
    if (isLeader_ && !options_.metrics.empty())
      metrics_ = File::openForAppending(options_.metrics);
  }

  void train() {
    if (isLeader_)
      announce();
    {
      Progress progress(options_.steps, options_.logEvery);
      while (trainer_.state().step < options_.steps) {
        const StepRecord record = step();
        if (isLeader_) {
          progress.show(record);
          log(record);
        }
      }
    }
    if (!options_.saveWeights.empty()) {
      saveWeights(trainer_, options_.saveWeights);
      if (isLeader_)
        std::cout << "saved the weights to " << options_.saveWeights.string() << '\n';
    }
    agree(trainer_.communicator(), {.call = "the end of training", .error = metricsError_});
  }

private:
  void announce() {
    int64_t parameters = 0;
    for (const ParameterInfo &parameter : trainer_.state().parameters())
      parameters += parameter.elements();
    std::cout << "training " << parameters << " parameters on " << trainer_.communicator().size() << " rank(s) of "
              << at::get_num_threads() << " thread(s); " << loader_->globalBatch() << " of " << loader_->samples()
              << " samples in a step\n"
              << std::flush;
  }

  StepRecord step() {
    const auto start = std::chrono::steady_clock::now();
    std::vector<Batch> batches;
    const std::string refusal = errorOf([&] { batches = loader_->batchesAt(position_); });
    std::map<std::string, double> reports = trainer_.step(batches, options_.groups, refusal);
    position_ += loader_->globalBatch();
    return {.step = trainer_.state().step,
            .loss = reports["loss"],
            .gradNorm = reports["grad_norm"],
            .lr = options_.groups.empty() ? 0 : options_.groups.front().lr,
            .seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count(),
            .tokens = loader_->globalBatch() * loader_->tokensPerSample(),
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

  const Options &options_;
  Trainer &trainer_;
  bool isLeader_;
  std::unique_ptr<Loader> loader_;
  /// Samples trained on so far.
  int64_t position_ = 0;
  std::optional<File> metrics_;
  std::string metricsError_;
};

int runRank(const std::shared_ptr<const Program> &program, const Options &options, Job job) {
  try {
    job.timeout = std::chrono::duration<double>(options.timeoutSeconds);
    at::set_num_threads(options.threads > 0 ? options.threads : threadsPerRank(job.size));
    Trainer trainer(joinSharedMemory(job), makeCpuDevice(gemmLibraryNamed(options.gemm)), options.seed);
    try {
      Run run(options, trainer);
      runTogether(trainer.communicator(), "starting", [&] { run.prepare(program); });
      run.train();
      return 0;
    } catch (const AgreedError &error) {
      if (job.rank == 0)
        std::cerr << concat("error: ", error.what(), "\n");
      // A launcher ends all ranks when the first exits, so none does until the message is out.
      trainer.communicator().exchange("");
    }
  } catch (const std::exception &error) {
    std::cerr << concat("error on rank ", job.rank, ": ", messageOf(error), "\n");
  }
  return 1;
}

int trainMain(int argc, char **argv, const fsdpc_program &descriptor) {
  // A closed stdout or a file size limit must be an error at most, never the end of the process.
  std::ignore = std::signal(SIGPIPE, SIG_IGN);
  std::ignore = std::signal(SIGXFSZ, SIG_IGN);
  const auto program = std::make_shared<const Program>(descriptor);
  const std::variant<Options, int> parsed = Options::parse(argc, argv, program->manifest());
  if (const int *status = std::get_if<int>(&parsed))
    return *status;

  const auto rankMain = [&](const Job &job) { return runRank(program, std::get<Options>(parsed), job); };
  const auto ranks = static_cast<int>(program->manifest().worldSize);
  const std::optional<Job> job = Job::fromEnvironment();
  if (job && job->size != ranks)
    throw Error(argv[0], " was compiled for ", ranks, " rank(s), but the launcher started ", job->size, "; start ",
                ranks, ", or compile with --world-size ", job->size);
  return job || ranks == 1 ? rankMain(job.value_or(Job{})) : launchRanks(ranks, rankMain);
}

} // namespace
} // namespace fsdpc

int fsdpc_train_main(int argc, char **argv, const fsdpc_program *program) {
  try {
    return fsdpc::trainMain(argc, argv, *program);
  } catch (const std::exception &error) {
    std::cerr << fsdpc::concat("error: ", fsdpc::messageOf(error), "\n");
    return 1;
  }
}
