#pragma once

#include "runtime/checkpoint/Digest.h"
#include "runtime/data/BareTokens.h"
#include "runtime/state/Manifest.h"

#include <filesystem>
#include <memory>

namespace fsdpc {

/// The samples in a file, in the form of a program's inputs. Each is read when it is needed: a mapping
/// would grow the resident size, and crash if the file shrank.
class Dataset {
public:
  virtual ~Dataset() = default;

  /// Opens a safetensors file or a token file, and checks that it fits the program.
  static std::unique_ptr<Dataset> open(const std::filesystem::path &path, const Manifest &manifest,
                                       TokenBits tokenBits = {});

  /// At least 1.
  virtual int64_t samples() const = 0;
  /// The shape of one sample of an input: without the batch's first dimension.
  virtual Shape sampleShape(size_t input) const = 0;
  /// Copies one sample of an input. An index outside the vocabulary is an error that names its position.
  virtual void read(size_t input, int64_t sample, std::span<std::byte> target) const = 0;
  /// The parts of the file that the program reads.
  virtual std::vector<Extent> extents() const = 0;
};

} // namespace fsdpc
