#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <span>
#include <string>
#include <utility>

namespace fsdpc {

/// Owns a file descriptor. Its operations finish or throw an error that names the file.
class File {
public:
  File() = default;
  File(int descriptor, std::string name) : descriptor_(descriptor), name_(std::move(name)) {}
  File(File &&other) noexcept { *this = std::move(other); }
  File &operator=(File &&other) noexcept;
  ~File();

  /// Refuses anything but a regular file.
  static File openForReading(const std::filesystem::path &path);
  static File openForAppending(const std::filesystem::path &path);

  int descriptor() const { return descriptor_; }
  const std::string &name() const { return name_; }
  int64_t size() const;
  void readAt(int64_t offset, std::span<std::byte> bytes) const;
  void writeAt(int64_t offset, std::span<const std::byte> bytes) const;
  /// Writes page-aligned memory as the file's contents. Where the file system allows, the disk reads
  /// it directly, which takes neither processor time nor page cache.
  void writeUncached(std::span<const std::byte> bytes) const;
  /// After a failure, the file has none of the text.
  void append(std::string_view text) const;

private:
  int descriptor_ = -1;
  std::string name_;
};

/// A file that takes its name only in `commit`, so that an earlier one survives any failure.
class AtomicFile {
public:
  explicit AtomicFile(std::filesystem::path path);
  AtomicFile(const AtomicFile &) = delete;
  AtomicFile &operator=(const AtomicFile &) = delete;
  ~AtomicFile();

  const File &file() const { return file_; }
  /// Once it returns, the file is whole and on disk.
  void commit();

private:
  std::filesystem::path path_;
  std::filesystem::path partial_;
  /// Where the file system allows, it has no name so far, and so vanishes with a process that is killed.
  bool isNameless_ = false;
  File file_;
};

std::string readWholeFile(const std::filesystem::path &path, int64_t maxBytes = INT64_MAX);
/// Through an `AtomicFile`.
void writeWholeFile(const std::filesystem::path &path, std::string_view bytes);

File openFolder(const std::filesystem::path &folder);
/// With its parents. One that exists is fine.
void createFolder(const std::filesystem::path &folder);
/// Makes the entries of a folder durable.
void syncFolder(const std::filesystem::path &folder);

} // namespace fsdpc
