#pragma once

#include "runtime/support/File.h"

#include <vector>

namespace fsdpc {

/// Consecutive bytes of a file, and what they mean, such as a tensor's name and shape.
struct Extent {
  const File *file = nullptr;
  int64_t offsetBytes = 0;
  int64_t bytes = 0;
  std::string label;
};

/// Which of several readers this is. Readers take the blocks of their extents in turn.
struct DigestShare {
  int index = 0;
  int count = 1;
};

/// One reader's term of a digest of labels, sizes and every byte, wherever they are stored. The sum of all readers'
/// terms does not depend on how many they are. Labels must differ from each other.
///
/// Checkpoints store these digests, so the method is part of their format.
uint64_t digestTermOf(std::vector<Extent> extents, DigestShare share = {});

std::string formatDigest(uint64_t digest);

} // namespace fsdpc
