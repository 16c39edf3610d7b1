#include "runtime/support/File.h"

#include "runtime/support/Error.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

namespace fs = std::filesystem;

namespace fsdpc {
namespace {

constexpr mode_t kNewFileMode = 0666;

File openFile(const fs::path &path, int flags, const char *purpose, const fs::path &shownPath) {
  const int descriptor = ::open(path.c_str(), flags | O_CLOEXEC, kNewFileMode);
  if (descriptor < 0)
    throwSystemError("cannot ", purpose, " ", shownPath.string());
  return {descriptor, shownPath.string()};
}

struct stat statusOf(const File &file) {
  struct stat status = {};
  if (::fstat(file.descriptor(), &status) != 0)
    throwSystemError("cannot read ", file.name());
  return status;
}

std::string pathOf(const File &file) { return concat("/proc/self/fd/", file.descriptor()); }

void syncEntries(const File &folder) {
  // Some file systems cannot sync a folder, and say so with EINVAL.
  if (::fsync(folder.descriptor()) != 0 && errno != EINVAL)
    throwSystemError("cannot write ", folder.name());
}

/// Calls `transfer(bytesDone)` until `total` bytes have moved.
template <typename Transfer>
void transferAll(size_t total, const char *verb, const std::string &name, Transfer transfer) {
  for (size_t done = 0; done < total;) {
    const ssize_t moved = transfer(done);
    if (moved < 0 && errno != EINTR)
      throwSystemError("cannot ", verb, " ", name);
    if (moved == 0)
      throw Error("cannot ", verb, " ", name, ": it ends too early");
    done += std::max<ssize_t>(moved, 0);
  }
}

} // namespace

File &File::operator=(File &&other) noexcept {
  std::swap(descriptor_, other.descriptor_);
  std::swap(name_, other.name_);
  return *this;
}

File::~File() {
  if (descriptor_ >= 0)
    ::close(descriptor_);
}

File File::openForReading(const fs::path &path) {
  // Without O_NONBLOCK, opening a pipe would wait for a writer.
  File file = openFile(path, O_RDONLY | O_NONBLOCK, "read", path);
  if (!S_ISREG(statusOf(file).st_mode))
    throw Error("cannot read ", path.string(), ": it is not a regular file");
  return file;
}

File File::openForAppending(const fs::path &path) {
  return openFile(path, O_WRONLY | O_CREAT | O_APPEND, "write", path);
}

int64_t File::size() const { return statusOf(*this).st_size; }

void File::readAt(int64_t offset, std::span<std::byte> bytes) const {
  transferAll(bytes.size(), "read", name_, [&](size_t done) {
    return ::pread(descriptor_, bytes.data() + done, bytes.size() - done, offset + static_cast<off_t>(done));
  });
}

void File::writeAt(int64_t offset, std::span<const std::byte> bytes) const {
  transferAll(bytes.size(), "write", name_, [&](size_t done) {
    return ::pwrite(descriptor_, bytes.data() + done, bytes.size() - done, offset + static_cast<off_t>(done));
  });
}

void File::writeUncached(std::span<const std::byte> bytes) const {
  const auto pageBytes = static_cast<size_t>(::getpagesize());
  size_t done = 0;
  if (const int flags = ::fcntl(descriptor_, F_GETFL);
      flags >= 0 && ::fcntl(descriptor_, F_SETFL, flags | O_DIRECT) == 0) {
    for (ssize_t moved = 1; moved > 0 && bytes.size() - done >= pageBytes; done += std::max<ssize_t>(moved, 0))
      moved = ::pwrite(descriptor_, bytes.data() + done, (bytes.size() - done) / pageBytes * pageBytes,
                       static_cast<off_t>(done));
    ::fcntl(descriptor_, F_SETFL, flags);
  }
  // The end of the last page; or, after an error, the rest, which reports the error if it is a real one.
  writeAt(static_cast<int64_t>(done), bytes.subspan(done));
}

void File::append(std::string_view text) const {
  const int64_t before = size();
  try {
    transferAll(text.size(), "write", name_,
                [&](size_t done) { return ::write(descriptor_, text.data() + done, text.size() - done); });
  } catch (const Error &) {
    std::ignore = ::ftruncate(descriptor_, before);
    throw;
  }
}

AtomicFile::AtomicFile(fs::path path) : path_(std::move(path)) {
  std::error_code ignored;
  if (fs::exists(path_, ignored) && !fs::is_regular_file(path_, ignored))
    throw Error("cannot write ", path_.string(), ": it exists and is not a regular file");
  partial_ = path_.parent_path() / concat(".", path_.filename().string(), ".", ::getpid(), ".partial");
  file_ =
      File(::open(fs::absolute(path_).parent_path().c_str(), O_WRONLY | O_TMPFILE | O_CLOEXEC, kNewFileMode), path_);
  isNameless_ = file_.descriptor() >= 0 && fs::exists(pathOf(file_), ignored);
  if (!isNameless_)
    file_ = openFile(partial_, O_WRONLY | O_CREAT | O_TRUNC | O_NOFOLLOW, "write", path_);
}

AtomicFile::~AtomicFile() {
  if (!partial_.empty())
    ::unlink(partial_.c_str());
}

void AtomicFile::commit() {
  // Opened first, because whoever waits for this file may rename the folder as soon as it appears.
  const File folder = openFolder(fs::absolute(path_).parent_path());
  // A link cannot replace a file, so it goes by way of the partial name.
  if (isNameless_)
    ::unlink(partial_.c_str());
  if (::fsync(file_.descriptor()) != 0 ||
      (isNameless_ && ::linkat(AT_FDCWD, pathOf(file_).c_str(), AT_FDCWD, partial_.c_str(), AT_SYMLINK_FOLLOW) != 0) ||
      ::rename(partial_.c_str(), path_.c_str()) != 0)
    throwSystemError("cannot write ", path_.string());
  partial_.clear();
  syncEntries(folder);
}

std::string readWholeFile(const fs::path &path, int64_t maxBytes) {
  const File file = File::openForReading(path);
  if (file.size() > maxBytes)
    throw Error(path.string(), " has ", file.size(), " bytes, and the limit for such a file is ", maxBytes);
  std::string bytes(file.size(), '\0');
  file.readAt(0, std::as_writable_bytes(std::span(bytes)));
  return bytes;
}

void writeWholeFile(const fs::path &path, std::string_view bytes) {
  AtomicFile output(path);
  output.file().append(bytes);
  output.commit();
}

File openFolder(const fs::path &folder) { return openFile(folder, O_RDONLY | O_DIRECTORY, "open", folder); }

void createFolder(const fs::path &folder) {
  std::error_code error;
  if (fs::create_directories(folder, error))
    syncFolder(folder / "..");
  if (error)
    throw Error("cannot create the folder ", folder.string(), ": ", error.message());
}

void syncFolder(const fs::path &folder) { syncEntries(openFolder(folder)); }

} // namespace fsdpc
