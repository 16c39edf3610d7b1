#pragma once

#include "runtime/checkpoint/Safetensors.h"

namespace fsdpc {

/// A model's weights as people have them: one safetensors file, the index of several, or a folder with either.
class WeightFiles {
public:
  explicit WeightFiles(const std::filesystem::path &path);

  struct Tensor {
    const File *file = nullptr;
    SafetensorsReader::Entry entry;
  };

  const std::string &name() const { return name_; }
  /// The files that hold the tensors.
  std::vector<std::filesystem::path> paths() const;
  const std::map<std::string, Tensor> &tensors() const { return tensors_; }

private:
  void openIndex(const std::filesystem::path &index);

  std::string name_;
  std::map<std::string, SafetensorsReader> files_;
  std::map<std::string, Tensor> tensors_;
};

/// Another model's weights that `from_pretrained` would no longer load, or would mix with ours, once the new file
/// `path` is written; or an empty path.
std::filesystem::path findWeightsHiddenBy(const std::filesystem::path &path);

} // namespace fsdpc
