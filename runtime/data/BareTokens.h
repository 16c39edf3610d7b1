#pragma once

#include "runtime/support/File.h"

namespace fsdpc {

/// What the user has said about the width of tokens without a header.
struct TokenBits {
  /// 16, 32 or 64; or 0, if nothing was said.
  int64_t bits = 0;
  /// Whether it was said of this file, and so holds even if only another width fits.
  bool isOfThisFile = true;
};

/// The bytes of each token in a file without a header: the width given, or else the only one that fits.
/// It throws if none or several fit, and for text and other well-known formats.
int64_t bareTokenBytes(const File &file, int64_t vocabulary, TokenBits given);

} // namespace fsdpc
