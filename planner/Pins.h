#pragma once

#include "planner/Space.h"

#include "llvm/Support/Error.h"
#include "llvm/Support/GlobPattern.h"

namespace fsdpc::planner {

/// The outermost module on a path that the glob matches. The model itself has the empty path.
std::optional<llvm::StringRef> findMatch(const llvm::GlobPattern &glob, llvm::StringRef path);

/// A user's choice for the modules that a glob matches, and all that is inside them.
struct Pin {
  enum class Kind : uint8_t {
    Recompute,
    Gathered,
    Reduce,
    Bucket,
    Prefetch,
    Lag,
    Weights,
    Gradients,
    Optimizer,
    Activations,
    Update
  };

  std::string pattern;
  Kind kind = Kind::Recompute;
  uint8_t value = 0;

  /// `text` has the form PATTERN:CHOICE=VALUE.
  static llvm::Expected<Pin> parse(llvm::StringRef text);
  /// The tier that the pin asks for, or the device.
  Tier tier() const { return kind >= Kind::Weights && kind <= Kind::Activations ? static_cast<Tier>(value) : kDevice; }
  /// Fixes the pin's slots, and returns whether the pattern matches anything.
  bool apply(const Graph &graph, Space &space) const;
};

} // namespace fsdpc::planner
