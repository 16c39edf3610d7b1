#include "runtime/device/cpu/HostMemory.h"

#include "runtime/support/Error.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/sysinfo.h>
#include <unistd.h>

#include <fstream>
#include <memory>
#include <optional>

namespace fsdpc {
namespace {

// MADV_POPULATE_WRITE and MADV_COLLAPSE, which older headers lack. They only save time, and need Linux 5.14 and 6.1.
constexpr int kPopulateAdvice = 23;
constexpr int kCollapseAdvice = 25;

std::optional<int64_t> findSize(const char *path, std::string_view label) {
  std::ifstream lines(path);
  int64_t kibibytes = 0;
  for (std::string word; lines >> word;)
    if (word == label && lines >> kibibytes)
      return kibibytes << 10;
  return std::nullopt;
}

File createAnonymousFile(int64_t bytes) {
  File file(::memfd_create("fsdpc", MFD_CLOEXEC), "shared memory");
  if (file.descriptor() < 0 || ::fchmod(file.descriptor(), S_IRUSR | S_IWUSR) != 0 ||
      ::ftruncate(file.descriptor(), std::max<int64_t>(bytes, 1)) != 0)
    throwSystemError("cannot create ", bytes, " bytes of shared memory");
  return file;
}

} // namespace

int64_t machineBytes() {
  struct sysinfo machine = {};
  return ::sysinfo(&machine) == 0 ? static_cast<int64_t>((machine.totalram + machine.totalswap) * machine.mem_unit)
                                  : INT64_MAX;
}

int64_t availableBytes() { return findSize("/proc/meminfo", "MemAvailable:").value_or(machineBytes()); }

// getrusage would include the peak of the process that started this one.
int64_t peakResidentBytes() { return findSize("/proc/self/status", "VmHWM:").value_or(0); }

HostMemory::HostMemory(int64_t bytes) : HostMemory(createAnonymousFile(bytes)) {}

HostMemory::HostMemory(File file) : file_(std::move(file)), mapping_(file_.size(), PROT_NONE, MAP_NORESERVE) {
  const std::span range = mapping_.bytes();
  if (::mmap(range.data(), range.size(), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, file_.descriptor(), 0) ==
      MAP_FAILED)
    throwSystemError("cannot map ", range.size(), " bytes of shared memory");
}

void HostMemory::commit(int64_t offset, int64_t size) {
  if (size == 0)
    return;
  // The kernel would go on allocating until it kills a process, so a hopeless request stops here.
  if (const int64_t total = machineBytes(); size > total)
    throw Error("the program needs ", size >> 20, " MiB in one piece, but this machine has ", total >> 20, " MiB");
  // Huge pages speed up both GEMM and the peers' reads. Most systems give shared memory none unless
  // asked in this way, which needs one small page in each. If it fails, small pages do.
  const int64_t firstHuge = (offset + kHugePageBytes - 1) / kHugePageBytes * kHugePageBytes;
  for (int64_t page = firstHuge; page + kHugePageBytes <= offset + size; page += kHugePageBytes)
    if (::fallocate(file_.descriptor(), 0, page, 1) != 0 ||
        ::madvise(bytes().data() + page, kHugePageBytes, kCollapseAdvice) != 0)
      break;
  while (::fallocate(file_.descriptor(), 0, offset, size) != 0)
    if (errno != EINTR)
      throwSystemError("cannot allocate ", size >> 20, " MiB");
}

void HostMemory::release(int64_t offset, int64_t size) {
  std::ignore = ::fallocate(file_.descriptor(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, offset, size);
}

void prefault(std::span<std::byte> memory) {
  const auto pageBytes = static_cast<size_t>(::getpagesize());
  void *firstPage = memory.data();
  if (size_t space = memory.size(); std::align(pageBytes, pageBytes, firstPage, space) != nullptr)
    ::madvise(firstPage, space / pageBytes * pageBytes, kPopulateAdvice);
}

} // namespace fsdpc
