#include "runtime/train/Launcher.h"

#include "runtime/support/Error.h"
#include "runtime/train/Signals.h"

#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstring>
#include <iostream>
#include <map>
#include <random>
#include <thread>
#include <utility>

namespace fsdpc {
namespace {

using Clock = std::chrono::steady_clock;

/// How long the other ranks get to stop by themselves, with their own message, after one has failed.
constexpr std::chrono::seconds kGracePeriod(5);
constexpr std::chrono::milliseconds kLookInterval(20);

[[noreturn]] void becomeRank(const Job &job, pid_t launcher, const std::function<int(const Job &)> &rankMain) {
  ::prctl(PR_SET_PDEATHSIG, SIGKILL);
  const int status = ::getppid() == launcher ? rankMain(job) : 1;
  std::cout.flush();
  // The exit handlers belong to the launcher.
  ::_exit(status);
}

int supervise(std::map<pid_t, int> running) {
  const auto signalAll = [&](int signal) {
    for (const auto &[process, rank] : running)
      ::kill(process, signal);
  };
  const StopSignals signals;
  int result = 0;
  bool isStopping = false;
  bool hasKilled = false;
  Clock::time_point deadline = Clock::time_point::max();
  while (!running.empty()) {
    // As SIGTERM, because the ranks may have had the same Ctrl-C, and a second would end them unsaved.
    if (StopSignals::first() != 0 && !std::exchange(isStopping, true))
      signalAll(SIGTERM);
    int status = 0;
    const pid_t ended = ::waitpid(-1, &status, WNOHANG);
    if (ended < 0 && errno != EINTR)
      throwSystemError("cannot wait for the ranks");
    const auto rank = running.extract(ended);
    if (!rank) {
      if (Clock::now() > deadline) {
        signalAll(SIGKILL);
        hasKilled = true;
      }
      std::this_thread::sleep_for(kLookInterval);
    } else if (status != 0) {
      const int signal = WIFSIGNALED(status) ? WTERMSIG(status) : 0;
      const int code = signal != 0 ? 1 : WEXITSTATUS(status);
      const bool wasAsked =
          StopSignals::first() != 0 && (signal == SIGTERM || signal == SIGINT || code > kSignalStatus);
      // A rank that a signal ended may be reaped after the ranks that failed because of it, so each one is named.
      if (signal != 0 && !wasAsked && !hasKilled)
        std::cerr << concat("error: rank ", rank.mapped(), " was ended by signal ", signal, " (", ::strsignal(signal),
                            ")\n");
      if (result == 0) {
        result = wasAsked ? kSignalStatus + StopSignals::first() : code;
        deadline = Clock::now() + kGracePeriod;
      }
    }
  }
  return result;
}

} // namespace

int launchRanks(int ranks, const std::function<int(const Job &)> &rankMain) {
  const pid_t launcher = ::getpid();
  std::random_device entropy;
  const std::string name = concat(launcher, "/", entropy(), "/", entropy());
  // An ignored SIGCHLD is inherited, and would discard the ranks' exit statuses.
  std::ignore = std::signal(SIGCHLD, SIG_DFL);
  std::cout.flush();
  std::map<pid_t, int> running;
  for (int rank = 0; rank < ranks; ++rank) {
    const pid_t process = ::fork();
    if (process < 0)
      throwSystemError("cannot start rank ", rank);
    if (process == 0)
      becomeRank({.rank = rank, .size = ranks, .name = name}, launcher, rankMain);
    running[process] = rank;
  }
  return supervise(std::move(running));
}

} // namespace fsdpc
