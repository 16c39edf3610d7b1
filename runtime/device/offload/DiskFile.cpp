#include "runtime/device/offload/DiskFile.h"

#include "runtime/support/Error.h"
#include "schema/Spaces.h"

#include <asio/post.hpp>
#include <asio/thread_pool.hpp>
#include <fcntl.h>
#include <linux/magic.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

namespace fsdpc {
namespace {

/// As many requests as this are with the disk at once.
constexpr size_t kWorkerThreads = 8;
constexpr sched_param kNoPriority = {};

struct statfs fileSystemOf(const File &file) {
  struct statfs system = {};
  if (::fstatfs(file.descriptor(), &system) != 0)
    throwSystemError("cannot examine ", file.name());
  return system;
}

File createNameless(const std::filesystem::path &folder) {
  const std::string name = "the offload file in " + folder.string();
  File file(::open(folder.c_str(), O_RDWR | O_TMPFILE | O_EXCL | O_CLOEXEC, S_IRUSR | S_IWUSR), name);
  // A network's file system has no such files, so this one has a name for an instant.
  if (std::string path = folder / ".fsdpc-offload-XXXXXX"; file.descriptor() < 0 && errno == EOPNOTSUPP) {
    file = File(::mkostemp(path.data(), O_CLOEXEC), name);
    if (file.descriptor() >= 0)
      ::unlink(path.c_str());
  }
  if (file.descriptor() < 0)
    throwSystemError("cannot offload to ", folder.string());
  return file;
}

} // namespace

// Threads do the waiting, and not io_uring, which the default seccomp profile of containers forbids.
struct DiskFile::Workers {
  asio::thread_pool pool{kWorkerThreads};

  template <typename Work> std::future<void> start(Work work) {
    std::packaged_task<void()> task(std::move(work));
    std::future<void> done = task.get_future();
    asio::post(pool, [task = std::move(task)]() mutable {
      // A worker that wakes must not preempt the thread that computes.
      [[maybe_unused]] thread_local const int status = ::sched_setscheduler(0, SCHED_BATCH, &kNoPriority);
      task();
    });
    return done;
  }
};

DiskFile::DiskFile(const std::filesystem::path &folder) : folder_(folder) {
  createFolder(folder);
  file_ = createNameless(folder);
  if (const auto type = fileSystemOf(file_).f_type;
      std::cmp_equal(type, TMPFS_MAGIC) || std::cmp_equal(type, RAMFS_MAGIC))
    throw Error("cannot offload to ", folder.string(), ": it lies in memory; choose a folder on a disk");
  if (::fcntl(file_.descriptor(), F_SETFL, O_DIRECT) != 0)
    throw Error("cannot offload to ", folder.string(), ": its file system has no direct I/O; choose a local disk");
  workers_ = std::make_unique<Workers>();
}

DiskFile::~DiskFile() { workers_->pool.join(); }

void DiskFile::reserve(int64_t bytes) {
  const int64_t lacking = next_ + (schema::alignedToPage(bytes) - allocatedBytes_) - end_;
  if (lacking <= 0)
    return;
  const auto refuse = [&](const std::string &why) {
    return Error("cannot offload to ", folder_.string(), ": a rank needs ", (bytes >> 20) + 1, " MiB there, but ", why);
  };
  // Above this limit, the system would end the process with a signal.
  if (rlimit limit = {}; ::getrlimit(RLIMIT_FSIZE, &limit) == 0 && std::cmp_greater(end_ + lacking, limit.rlim_cur))
    throw refuse(concat("ulimit -f allows files of ", limit.rlim_cur >> 20, " MiB"));
  const struct statfs system = fileSystemOf(file_);
  if (const auto available = static_cast<int64_t>(system.f_bavail * system.f_bsize); lacking > available)
    throw refuse(concat("only ", available >> 20, " MiB are free"));
  int status = 0;
  do
    status = ::fallocate(file_.descriptor(), 0, end_, lacking);
  while (status != 0 && errno == EINTR);
  // A file system that cannot set room aside reports a full disk at the write.
  if (status != 0 && errno == EOPNOTSUPP)
    status = ::ftruncate(file_.descriptor(), end_ + lacking);
  if (status != 0) {
    const std::string reason = std::generic_category().message(errno);
    std::ignore = ::ftruncate(file_.descriptor(), end_);
    throw refuse("the system says: " + reason);
  }
  end_ += lacking;
}

int64_t DiskFile::allocate(int64_t bytes) {
  bytes = schema::alignedToPage(bytes);
  reserve(allocatedBytes_ + bytes);
  allocatedBytes_ += bytes;
  return std::exchange(next_, next_ + bytes);
}

void DiskFile::free(int64_t offset, int64_t bytes) {
  bytes = schema::alignedToPage(bytes);
  allocatedBytes_ -= bytes;
  std::ignore = ::fallocate(file_.descriptor(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, offset, bytes);
}

std::shared_ptr<std::byte> DiskFile::map(int64_t offset, int64_t bytes) const {
  void *start = ::mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file_.descriptor(), offset);
  if (start == MAP_FAILED)
    throwSystemError("cannot map ", file_.name());
  return {static_cast<std::byte *>(start), [bytes](std::byte *pages) { ::munmap(pages, bytes); }};
}

std::future<void> DiskFile::read(int64_t offset, std::span<std::byte> pages) {
  return workers_->start([=, this] { file_.readAt(offset, pages); });
}

std::future<void> DiskFile::write(int64_t offset, std::span<const std::byte> pages) {
  return workers_->start([=, this] { file_.writeAt(offset, pages); });
}

} // namespace fsdpc
