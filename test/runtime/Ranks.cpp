#include "test/runtime/Ranks.h"

#include "runtime/comm/Agreement.h"
#include "runtime/comm/StagedCommunicator.h"
#include "runtime/device/cpu/StressDevice.h"
#include "runtime/support/Error.h"
#include "runtime/support/File.h"
#include "runtime/train/Launcher.h"

#include <sys/mman.h>

#include <atomic>
#include <thread>

namespace fs = std::filesystem;

namespace fsdpc {
namespace {

class FolderStore final : public RendezvousStore {
public:
  explicit FolderStore(fs::path folder) : folder_(std::move(folder)) {}

  void set(const std::string &key, const std::string &value) override { writeWholeFile(pathOf(key), value); }
  std::string get(const std::string &key) override {
    while (!fs::exists(pathOf(key)))
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    return readWholeFile(pathOf(key));
  }

private:
  fs::path pathOf(const std::string &key) const { return folder_ / concat(std::hash<std::string>()(key)); }

  fs::path folder_;
};

Backend open(Link link, Job job, const fs::path &folder) {
  job.mayBeSpread = link == Link::Tcp || link == Link::TwoLevel;
  job.rendezvousStore = std::make_shared<FolderStore>(folder);
  job.masterAddress = "127.0.0.1";
  const Rendezvous rendezvous = meet(job, concat("host ", link == Link::Tcp ? job.rank : job.rank / 2));
  const bool sharesGpu = link == Link::SharedGpuStaged || link == Link::SharedGpu;
  ::setenv("FSDPC_STAGE_COLLECTIVES", link == Link::SharedGpuStaged ? "1" : "0", 1);
  if (link == Link::NcclRegistered)
    ::setenv("NCCL_LOCAL_REGISTER", "1", 1);
  Backend backend = openBackend(rendezvous, {.target = link > Link::Staged ? "cuda" : "cpu",
                                             .index = sharesGpu ? std::optional(0) : std::nullopt,
                                             .sharesGpus = sharesGpu,
                                             .isStressed = link == Link::Staged});
  if (link == Link::Staged)
    backend.communicator = stageThrough(rendezvous.communicator, *backend.device);
  return backend;
}

fs::path scratchFolder() { return fs::path(testing::TempDir()) / concat("fsdpc-ranks-", ::getpid()); }

/// The number of ranks that have reached the end of their test. Forked ranks share it with their launcher.
std::atomic<int> &finishedRanks() {
  static void *const page =
      ::mmap(nullptr, sizeof(std::atomic<int>), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  if (page == MAP_FAILED)
    throwSystemError("cannot map the count of finished ranks");
  return *static_cast<std::atomic<int> *>(page);
}

/// Returns the rank's exit status.
int finishRank() {
  ++finishedRanks();
  std::ignore = std::fflush(stdout);
  return testing::Test::HasFailure() ? 1 : 0;
}

} // namespace

const char *nameOf(Link link) {
  constexpr std::array kNames = {"SharedMemory",    "Tcp",       "TwoLevel", "Staged",
                                 "SharedGpuStaged", "SharedGpu", "Nccl",     "NcclRegistered"};
  return kNames.at(static_cast<size_t>(link));
}

std::string findLack(Link link, int size) {
#ifndef FSDPC_HAS_CUDA
  if (link > Link::Staged)
    return "this build has no CUDA back end";
#endif
  if (link <= Link::Staged)
    return "";
  // In children, because a process that has used CUDA cannot fork ranks.
  static std::map<int, std::string> lacks;
  const int gpus = link >= Link::Nccl ? size : 1;
  if (!lacks.contains(gpus)) {
    const fs::path answer = scratchFolder().string() + ".txt";
    launchRanks(gpus, [&](const Job &job) {
      const std::string error = errorOf([&] { openBackend(meet(job), {.target = "cuda"}); });
      // Any other failure is the tests' to show.
      if (job.rank == 0)
        writeWholeFile(answer, error.starts_with("no CUDA device") || error.starts_with("too few GPUs") ? error : "");
      return 0;
    });
    lacks[gpus] = fs::exists(answer) ? readWholeFile(answer) : "";
    fs::remove(answer);
  }
  return lacks[gpus];
}

Rank::Rank(Link link, const Job &job, const fs::path &folder)
    : rank(job.rank), size(job.size), backend_(open(link, job, folder)) {
  constexpr int64_t kBytes = kFloats * sizeof(float);
  memory_ = link > Link::Staged ? device().allocate(kBytes) : device().reserve(kBytes);
  device().serve([&] { communicator().registerMemory(*memory_); });
}

Rank::~Rank() { backend_.communicator.reset(); }

void Rank::run(fsdpc_stream kind, const std::function<void(Stream &)> &issue) {
  Stream &stream = device().stream(kind);
  stream.wait(device().computeStream().record());
  issue(stream);
  device().computeStream().wait(stream.record());
  device().computeStream().drain();
  communicator().check();
}

void dieOnPurpose() { ::_exit(finishRank()); }

void onProcesses(int size, const std::function<void(const Job &)> &test, double timeoutSeconds) {
  const fs::path folder = scratchFolder();
  createFolder(folder);
  finishedRanks() = 0;
  const int status = launchRanks(size, [&](Job job) {
    ::setenv("TMPDIR", folder.c_str(), 1);
    job.timeout = std::chrono::duration<double>(timeoutSeconds);
    EXPECT_NO_THROW(test(job));
    return finishRank();
  });
  fs::remove_all(folder);
  EXPECT_EQ(status, 0);
  EXPECT_EQ(finishedRanks().load(), size) << "a rank ended before its test did";
}

void onRanks(Link link, int size, const std::function<void(Rank &)> &test, double timeoutSeconds) {
  const fs::path folder = scratchFolder();
  const auto asRank = [&](const Job &job) {
    Rank rank(link, job, folder);
    rank.device().serve([&] { test(rank); });
  };
  onProcesses(size, asRank, timeoutSeconds);
}

} // namespace fsdpc
