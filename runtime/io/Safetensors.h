#pragma once

#include "runtime/program/Manifest.h"
#include "runtime/support/File.h"

#include <map>

namespace fsdpc {

/// A safetensors file whose header has been checked against its size. No data is read until asked for.
class SafetensorsReader {
public:
  struct Entry {
    /// As the file spells it; it may be one that we do not know.
    std::string dtypeName;
    std::optional<Dtype> dtype;
    Shape shape;
    /// From the start of the file.
    int64_t offsetBytes = 0;
  };

  explicit SafetensorsReader(const std::filesystem::path &path);

  /// Whether a file begins as this format does.
  static bool recognises(const File &file);

  const File &file() const { return file_; }
  const std::map<std::string, Entry> &entries() const { return entries_; }

private:
  File file_;
  std::map<std::string, Entry> entries_;
};

/// Writes a safetensors file tensor by tensor, in any order. It appears whole, in `commit`, or not at all.
class SafetensorsWriter {
public:
  SafetensorsWriter(const std::filesystem::path &path, std::vector<TensorInfo> tensors);

  void write(const std::string &name, std::span<const std::byte> bytes);
  void commit();

private:
  struct Place {
    int64_t offsetBytes;
    int64_t bytes;
  };

  AtomicFile output_;
  /// Those not written yet.
  std::map<std::string, Place> places_;
  int64_t dataStart_ = 0;
};

} // namespace fsdpc
