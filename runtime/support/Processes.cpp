#include "runtime/support/Processes.h"

#include "runtime/support/Error.h"

#include <fcntl.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <csignal>
#include <fstream>
#include <iostream>
#include <thread>

namespace fsdpc {
namespace {

/// 0 if it is unknown.
pid_t parentOf(pid_t process) {
  std::ifstream status(concat("/proc/", process, "/status"));
  for (std::string line; std::getline(status, line);)
    if (constexpr std::string_view kKey = "PPid:"; line.starts_with(kKey))
      return std::stoi(line.substr(kKey.size()));
  return 0;
}

bool startedWith(pid_t process, const char *variable) {
  std::ifstream environment(concat("/proc/", process, "/environ"));
  const std::string prefix = concat(variable, "=");
  for (std::string entry; std::getline(environment, entry, '\0');)
    if (entry.starts_with(prefix))
      return true;
  return false;
}

/// The nearest ancestor that lacks a variable which the launcher gives its ranks; or 0. A wrapper
/// script may stand in between.
pid_t findLauncher() {
  for (const char *variable : {"TORCHELASTIC_MAX_RESTARTS", "OMPI_COMM_WORLD_SIZE", "MPI_LOCALNRANKS"})
    for (const pid_t process : std::getenv(variable) != nullptr ? lineage() : std::vector<pid_t>())
      if (process != ::getpid() && !startedWith(process, variable))
        return process;
  return 0;
}

/// `status` is the process's open file in /proc, which never comes to mean another process. A pidfd would need
/// Linux 5.3.
bool hasEnded(int status) {
  std::array<char, 256> text = {};
  if (::pread(status, text.data(), text.size() - 1, 0) < 0)
    return errno == ESRCH;
  return std::string_view(text.data()).find("\nState:\tZ") != std::string_view::npos;
}

} // namespace

std::vector<pid_t> lineage() {
  std::vector<pid_t> processes;
  for (pid_t process = ::getpid(); process > 0; process = parentOf(process))
    processes.push_back(process);
  return processes;
}

void endWithLauncher() {
  // A forked child has no copy of the thread, and needs its own.
  static std::atomic<pid_t> watching = 0;
  const pid_t launcher = watching.exchange(::getpid()) != ::getpid() ? findLauncher() : 0;
  const int handle = launcher > 0 ? ::open(concat("/proc/", launcher, "/status").c_str(), O_RDONLY | O_CLOEXEC) : -1;
  if (handle < 0)
    return;
  std::thread([handle] {
    while (!hasEnded(handle))
      std::this_thread::sleep_for(std::chrono::milliseconds(100));
    std::cerr << "error: the launcher has ended, so this rank ends too\n";
    ::kill(::getpid(), SIGKILL);
  }).detach();
}

} // namespace fsdpc
