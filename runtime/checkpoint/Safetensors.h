#pragma once

#include "runtime/state/Manifest.h"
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

/// Where everything lies in a safetensors file of some tensors.
struct SafetensorsLayout {
  explicit SafetensorsLayout(std::vector<TensorInfo> tensors);

  struct Place {
    /// From the start of the file.
    int64_t offsetBytes = 0;
    int64_t bytes = 0;
  };

  /// Whether a file has this very header and size, as only one that fsdpc wrote for the same tensors does.
  bool describes(const File &file) const;

  /// All that comes before the first tensor.
  std::string header;
  std::map<std::string, Place> places;
  int64_t fileBytes = 0;
};

/// Writes a safetensors file tensor by tensor, in any order. It appears whole, in `commit`, or not at all.
class SafetensorsWriter {
public:
  SafetensorsWriter(const std::filesystem::path &path, std::vector<TensorInfo> tensors);

  void write(const std::string &name, std::span<const std::byte> bytes);
  void commit();

private:
  AtomicFile output_;
  /// With the places of the tensors that are not written yet.
  SafetensorsLayout layout_;
};

} // namespace fsdpc
