#pragma once

#include "runtime/support/File.h"

namespace fsdpc {

/// Consecutive bytes of a file, and what they mean, such as a tensor's name and shape.
struct Extent {
  const File *file = nullptr;
  int64_t offsetBytes = 0;
  int64_t bytes = 0;
  std::string label;
};

/// Identifies labels, sizes and contents, wherever they are stored. Up to 256 MiB in all, it reads every byte. Of
/// more, it reads about 1,024 evenly spaced blocks of 64 KiB, with the start, middle and end of each extent.
///
/// Checkpoints store these digests, so the method is part of their format.
std::string digestOf(std::span<const Extent> extents);

} // namespace fsdpc
