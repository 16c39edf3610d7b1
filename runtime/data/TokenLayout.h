#pragma once

#include "runtime/data/BareTokens.h"

namespace fsdpc {

/// Where the tokens of a file lie, and what kind of little-endian integer each is.
struct TokenLayout {
  int64_t offsetBytes = 0;
  int64_t count = 0;
  int64_t tokenBytes = 2;
  bool isSigned = false;

  /// Tells the format from the contents. The vocabulary's size, or 0, and `given` are for a file that has no header.
  static TokenLayout of(const File &file, int64_t vocabulary, TokenBits given);

  void read(const File &file, int64_t first, std::span<int64_t> tokens) const;
};

} // namespace fsdpc
