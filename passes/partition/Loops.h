#pragma once

// The rules of partitioning. A call is a nest of loops, and any of its loops that is listed here can be split over the
// ranks. A call without any runs on whole operands.

#include "dialects/fsdp/Fsdp.h"
#include "passes/partition/Cuts.h"

namespace fsdpc::partition {

/// The names of the loops that mean more to a pass than their dimensions do.
inline constexpr llvm::StringLiteral kColumns = "columns";
inline constexpr llvm::StringLiteral kHeads = "heads";
inline constexpr llvm::StringLiteral kQueries = "queries";
inline constexpr llvm::StringLiteral kVocabulary = "vocabulary";
/// It is no loop of a call. A linear call runs on each rank's terms of a sum.
inline constexpr llvm::StringLiteral kTerms = "terms";

/// How a loop meets one of a call's tensors.
struct Port {
  enum class Role : uint8_t {
    /// Each rank needs all of the operand, or computes all of the result.
    Whole,
    /// The loop runs along a dimension.
    Along,
    /// The loop sums into the result, or starts that sum from the operand.
    Summed,
    /// The call reads only the operand's dtype.
    Unread,
  };
  Role role = Role::Whole;
  size_t dim = 0;
  /// The dimension's indices for each of the loop's, as a group has heads. If that leaves some, the dimension repeats
  /// the loop, as a concatenation does.
  Polynomial block = 1;

  static Port along(size_t dim, const Polynomial &block = 1) { return {Role::Along, dim, block}; }
  static Port summed() { return {Role::Summed}; }
  DimCut split(const Cut &ofLoop) const { return {dim, ofLoop.times(block)}; }
};

struct Loop {
  std::string name;
  Polynomial size;
  /// The inputs, and then the results.
  llvm::SmallVector<Port, 4> ports;
  /// The argument that lists the sizes of the result, if there is one.
  std::optional<size_t> shapeArgument = std::nullopt;

  bool sums() const;
  /// The loop's cut, if the storage of a port's tensor is cut along the loop.
  std::optional<Cut> findCut(size_t port, mlir::Value tensor, const Cut &ofStorage,
                             const compute::Bounds &bounds) const;
};

/// A call's inputs, and then its results.
llvm::SmallVector<mlir::Value> tensorsAtPorts(compute::CallOp call);
llvm::SmallVector<Loop, 4> findLoops(compute::CallOp call, const compute::Bounds &bounds);
/// The loop `kTerms`, if a call is linear in the inputs for which `isPartial` holds, and any other is one number.
std::optional<Loop> findTerms(compute::CallOp call, llvm::function_ref<bool(mlir::Value)> isPartial);
/// Whether a call reads only the dtype of an input.
bool isUnread(compute::CallOp call, size_t input);
/// "add" for "aten.add_.Tensor".
llvm::StringRef baseNameOf(compute::CallOp call);

} // namespace fsdpc::partition
