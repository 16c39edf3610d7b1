#include "runtime/comm/Job.h"

#include "runtime/support/Error.h"
#include "runtime/support/Hash.h"

#include <sched.h>
#include <sys/socket.h>
#include <unistd.h>

#include <charconv>
#include <cstdlib>

namespace fsdpc {
namespace {

// PyTorch's.
constexpr int kDefaultPort = 29500;

std::optional<int> parseInteger(const std::string &text) {
  int value = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  return error == std::errc() && end == text.data() + text.size() ? std::optional(value) : std::nullopt;
}

std::optional<int> integerVariable(const char *name) {
  const std::string text = variable(name);
  const std::optional<int> value = parseInteger(text);
  if (!text.empty() && !value)
    throw Error("the variable ", name, " is '", text, "', which is not a whole number");
  return value;
}

std::optional<Job> placeFrom(const char *rankName, const char *sizeName) {
  const std::optional<int> rank = integerVariable(rankName);
  const std::optional<int> size = integerVariable(sizeName);
  if (!rank && !size)
    return std::nullopt;
  if (!rank || !size || *rank < 0 || *rank >= *size)
    throw Error(rankName, "='", variable(rankName), "' and ", sizeName, "='", variable(sizeName),
                "' do not describe a rank");
  return Job{.rank = *rank, .size = *size, .name = "", .masterAddress = variable("MASTER_ADDR")};
}

void findMaster(Job &job, int defaultPort, const char *advice) {
  job.mayBeSpread = true;
  job.masterPort = integerVariable("MASTER_PORT").value_or(defaultPort);
  if (job.masterAddress.empty())
    throw Error("the job is on several hosts, but MASTER_ADDR does not name that of rank 0", advice);
  if (job.masterPort < 1 || job.masterPort > UINT16_MAX)
    throw Error("MASTER_PORT is ", job.masterPort, ", which is no port");
}

std::optional<Job> fromTorchrun() {
  std::optional<Job> job = placeFrom("RANK", "WORLD_SIZE");
  if (!job)
    return job;
  if (job->size > 1 && variable("MASTER_PORT").empty())
    throw Error("RANK and WORLD_SIZE are set, but MASTER_PORT, by which the ranks find each other, is not");
  job->name = concat(variable("MASTER_PORT"), "/", variable("TORCHELASTIC_RUN_ID"), "/",
                     variable("TORCHELASTIC_RESTART_COUNT"));
  job->hasAgentStore = variable("TORCHELASTIC_USE_AGENT_STORE") == "True";
  // Schedulers that start one rank in each container say nothing of the hosts.
  const std::string &master = job->masterAddress;
  const bool isLocal = master.empty() || master == "localhost" || master == "::1" || master.starts_with("127.");
  if (job->size > 1 && integerVariable("LOCAL_WORLD_SIZE").value_or(isLocal ? job->size : 0) != job->size)
    findMaster(*job, kDefaultPort, "");
  return job;
}

/// MPICH gives a job no name, but all its ranks on a host have a socket to one process.
std::string hydraProxy() {
  ucred peer = {.pid = ::getppid(), .uid = 0, .gid = 0};
  socklen_t size = sizeof(peer);
  ::getsockopt(integerVariable("PMI_FD").value_or(-1), SOL_SOCKET, SO_PEERCRED, &peer, &size);
  return concat(peer.pid);
}

std::optional<Job> fromMpirun() {
  const bool isOpenMpi = !variable("OMPI_COMM_WORLD_SIZE").empty();
  // Slurm sets the PMI variables too, but not this one.
  if (!isOpenMpi && variable("MPI_LOCALNRANKS").empty())
    return std::nullopt;
  std::optional<Job> job =
      isOpenMpi ? placeFrom("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE") : placeFrom("PMI_RANK", "PMI_SIZE");
  if (!job)
    return job;
  job->name = "mpirun/" + (isOpenMpi ? variable("PMIX_NAMESPACE") : hydraProxy());
  if (integerVariable(isOpenMpi ? "OMPI_COMM_WORLD_LOCAL_SIZE" : "MPI_LOCALNRANKS") != job->size)
    findMaster(*job, kDefaultPort,
               isOpenMpi ? "; pass mpirun -x MASTER_ADDR=HOST" : "; pass mpirun -genv MASTER_ADDR HOST");
  return job;
}

std::optional<Job> fromSrun() {
  // A batch script has a rank too, but only `srun` makes a step.
  if (variable("SLURM_STEP_NUM_TASKS").empty())
    return std::nullopt;
  std::optional<Job> job = placeFrom("SLURM_PROCID", "SLURM_STEP_NUM_TASKS");
  job->name = concat("srun/", variable("SLURM_JOB_ID"), "/", variable("SLURM_STEP_ID"));
  if (integerVariable("SLURM_STEP_NUM_NODES").value_or(1) == 1)
    return job;
  if (job->masterAddress.empty())
    job->masterAddress = firstHostIn(variable("SLURM_STEP_NODELIST"));
  // Steps that share a host need different ports. These lie below those that Linux hands out by itself.
  constexpr uint64_t kFirstPort = 20000;
  constexpr uint64_t kPorts = 9000;
  const uint64_t step = mix({std::strtoull(variable("SLURM_JOB_ID").c_str(), nullptr, 10),
                             std::strtoull(variable("SLURM_STEP_ID").c_str(), nullptr, 10)});
  findMaster(*job, static_cast<int>(kFirstPort + (step % kPorts)), "");
  return job;
}

} // namespace

std::string variable(const char *name) {
  const char *value = std::getenv(name);
  return value != nullptr ? value : "";
}

// From the innermost launcher outwards: `srun` may start `torchrun`, and `mpirun` uses `srun`.
std::optional<Job> Job::fromEnvironment() {
  if (std::optional<Job> job = fromTorchrun())
    return job;
  std::optional<Job> job = fromMpirun();
  if (!job)
    job = fromSrun();
  // One task, such as a shell, may go on to start ranks of its own.
  return job && job->size > 1 ? job : std::nullopt;
}

std::string firstHostIn(std::string_view list) {
  std::string name;
  for (size_t at = 0; at < list.size() && list[at] != ','; ++at) {
    if (list[at] != '[') {
      name += list[at];
      continue;
    }
    name += list.substr(at + 1, list.find_first_of("-,]", at) - at - 1);
    at = std::min(list.find(']', at), list.size());
  }
  return name;
}

int threadsPerRank(int ranksOnHost) {
  if (const int asked = parseInteger(variable("OMP_NUM_THREADS")).value_or(0); asked > 0)
    return asked;
  cpu_set_t cores;
  if (::sched_getaffinity(0, sizeof(cores), &cores) != 0)
    return 1;
  // Slurm gives each task cores of its own.
  if (const std::optional<int> own = parseInteger(variable("SLURM_CPUS_PER_TASK"));
      own && variable("RANK").empty() && parseInteger(variable("SLURM_STEP_NUM_TASKS")).value_or(1) > 1)
    return std::clamp(*own, 1, CPU_COUNT(&cores));
  return std::max(1, CPU_COUNT(&cores) / ranksOnHost);
}

} // namespace fsdpc
