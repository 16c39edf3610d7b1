// How a training executable starts its ranks, and how it ends.

#include <fsdpc/train.h>

#include "runtime/support/Error.h"
#include "runtime/train/Launcher.h"
#include "runtime/train/Options.h"
#include "runtime/train/Run.h"

#include <ATen/Parallel.h>

#include <dlfcn.h>

#include <csignal>
#include <iostream>

namespace fsdpc {
namespace {

/// The libraries register their operators with the dispatcher, and stay loaded.
void loadLibraries(const Options &options) {
  for (const std::string &path : options.libraries)
    if (::dlopen(std::filesystem::absolute(path).c_str(), RTLD_NOW | RTLD_LOCAL) == nullptr)
      throw Error("cannot load --library ", path, ": ", ::dlerror());
}

int runRank(const Programs &programs, const Options &options, Job job) {
  try {
    job.timeout = std::chrono::duration<double>(options.timeoutSeconds);
    const Rendezvous rendezvous = meet(job);
    // NCCL would listen on the host's outer interface.
    if (rendezvous.ranksOnHost == job.size)
      ::setenv("NCCL_SOCKET_IFNAME", "lo", /*replace=*/0);
    at::set_num_threads(options.threads > 0 ? options.threads : threadsPerRank(rendezvous.ranksOnHost));
    try {
      Trainer trainer(openBackend(rendezvous, options.device), options.seed.value_or(0));
      int status = 0;
      trainer.device().serve([&] { status = runTraining(trainer, programs, options); });
      return status;
    } catch (const AgreedError &error) {
      if (job.rank == 0)
        std::cerr << concat("error: ", error.what(), "\n");
      // A launcher ends all ranks when the first exits, so none does until the message is out.
      rendezvous.communicator->exchange("");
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
  Programs programs;
  for (const fsdpc_program *each = &descriptor; each != nullptr; each = each->next)
    programs.push_back(std::make_shared<const Program>(*each));
  const Manifest &manifest = programs.front()->manifest();
  const std::variant<Options, int> parsed = Options::parse(argc, argv, manifest);
  if (const int *status = std::get_if<int>(&parsed))
    return *status;
  loadLibraries(std::get<Options>(parsed));

  const auto rankMain = [&](const Job &job) { return runRank(programs, std::get<Options>(parsed), job); };
  const int ranks = manifest.mesh.ranks;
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
