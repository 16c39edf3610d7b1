#pragma once

#include "runtime/state/Manifest.h"

namespace fsdpc {

class Device;

/// A row-major tensor that the caller owns.
struct BatchTensor {
  std::string key;
  /// PyTorch's name for it, so that any dtype can be named in an error.
  std::string dtype;
  Shape shape;
  void *data = nullptr;
};

using Batch = std::vector<BatchTensor>;

/// A batch that fits a program.
struct BoundBatch {
  /// In the order of the program's inputs.
  std::vector<std::span<std::byte>> inputs;
  std::vector<int64_t> dims;
};

/// Checks keys, dtypes, shapes and indices. The error names the key. Indices that the device holds are read back.
BoundBatch bindBatch(const Manifest &manifest, const Batch &batch, Device &device);

/// Whether a value of an input that indexes a table lies inside it.
inline bool isValidIndex(const InputInfo &input, int64_t value) {
  return !input.indexLimit || (value >= 0 && value < *input.indexLimit) || value == input.ignoredIndex;
}

} // namespace fsdpc
