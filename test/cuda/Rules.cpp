#include "test/cuda/Rules.h"

#include "runtime/support/Error.h"
#include "test/cuda/Devices.h"

#include <dlfcn.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cstdlib>
#include <mutex>
#include <set>

namespace fsdpc::standin {
namespace {

struct Faults {
  Faults() {
    const char *variable = std::getenv("FSDPC_STANDIN_FAULTS");
    std::istringstream list(variable != nullptr ? variable : "");
    for (std::string fault; std::getline(list, fault, ',');)
      planted.insert(fault);
  }

  std::mutex mutex;
  std::set<std::string, std::less<>> planted;
};

Faults &faults() {
  static auto *const kFaults = new Faults();
  return *kFaults;
}

/// Ranks end without running exit handlers, so gcov would not write their counts.
void dumpCoverage() {
  void *backEnd = ::dlopen("libfsdpc_cuda.so", RTLD_LAZY | RTLD_NOLOAD);
  if (void *dump = backEnd != nullptr ? ::dlsym(backEnd, "__gcov_dump") : nullptr)
    reinterpret_cast<void (*)()>(dump)();
}

} // namespace

void breakRule(std::string_view rule, std::string_view detail) {
  const std::string line = concat("the rule `", rule, "` is broken: ", detail, "\n");
  std::ignore = ::write(STDERR_FILENO, line.data(), line.size());
  std::abort();
}

void plant(std::string_view fault) {
  const std::scoped_lock lock(faults().mutex);
  faults().planted.emplace(fault);
}

bool isPlanted(std::string_view fault) {
  const std::scoped_lock lock(faults().mutex);
  const auto &planted = faults().planted;
  return !planted.empty() && (planted.contains(fault) || planted.contains(concat(fault, "@", gpuInUse())));
}

} // namespace fsdpc::standin

/// Tests look this up to learn that they run on the stand-in.
extern "C" void fsdpc_cuda_standin() {}

extern "C" void _exit(int status) { // NOLINT(bugprone-reserved-identifier)
  if (fsdpc::standin::hasStarted())
    fsdpc::standin::dumpCoverage();
  for (;;)
    ::syscall(SYS_exit_group, status);
}
