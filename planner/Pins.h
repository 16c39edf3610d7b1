#pragma once

#include "planner/Space.h"

#include "llvm/Support/Error.h"

namespace fsdpc::planner {

/// A user's choice for the modules that a glob matches, and all that is inside them.
struct Pin {
  enum class Kind : uint8_t { Recompute, Gathered, Reduce, Bucket, Prefetch, Lag };

  std::string pattern;
  Kind kind = Kind::Recompute;
  uint8_t value = 0;

  /// `text` has the form PATTERN:CHOICE=VALUE.
  static llvm::Expected<Pin> parse(llvm::StringRef text);
  /// Fixes the pin's slots, and returns whether the pattern matches anything.
  bool apply(const Graph &graph, Space &space) const;
};

} // namespace fsdpc::planner
