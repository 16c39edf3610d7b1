#pragma once

#include "dialects/compute/Compute.h"

namespace fsdpc {

/// The indices that are known to be in range, because some calls have run. A derivative, such as those of a router's
/// gathers and of its experts' matmuls, takes the indices of forward again.
class CheckedIndices {
public:
  /// Takes it that the call has succeeded.
  void add(compute::CallOp call);
  /// Whether the call could fail only on indices, and those are known to be in range.
  bool covers(compute::CallOp call) const;

private:
  enum class Range : uint8_t {
    /// From 0 to below the extent.
    Positions,
    /// Negative ones count from the end.
    Wrapping,
    /// They rise, up to the extent.
    Ends,
  };
  /// The indices, an extent, and how they lie in it.
  using Fact = std::tuple<mlir::Value, mlir::AffineExpr, Range>;

  static std::optional<Fact> findRequired(compute::CallOp call);

  llvm::DenseSet<Fact> facts;
};

} // namespace fsdpc
