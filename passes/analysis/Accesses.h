#pragma once

// Follows the elements that a nest of loops reads back to where they come from, by exact arithmetic on indices.

#include "dialects/compute/NamedCalls.h"
#include "passes/analysis/Masks.h"

namespace fsdpc {

using Indices = llvm::SmallVector<Linear, 4>;

/// At each point of the loops, the element that lies `place` elements after the first of `base`, which is no view.
struct Access {
  mlir::Value base;
  Linear place;
  bool operator==(const Access &other) const = default;
};

/// The call that computes an access, and the indices of its result at which the access lies.
struct Source {
  compute::CallOp call;
  Indices indices;
};

/// An int64 as `linear` plus elements that the compiler does not know, each times a factor that is not 0.
struct IntegerSum {
  Linear linear;
  llvm::SmallVector<std::pair<Access, int64_t>, 2> terms;

  IntegerSum plus(const IntegerSum &other, int64_t factor) const;
};

class Accesses {
public:
  Accesses(Masks &masks, const compute::Bounds &bounds, Sizes loops)
      : masks(masks), bounds(bounds), loops(std::move(loops)) {}

  /// The counter of a loop, which is 0 if the loop runs once.
  Linear counter(size_t loop) const { return loops[loop] == 1 ? Linear() : Linear::counter(loop); }
  /// Whether a function is at least 0 at every point of the loops, at every size.
  bool isNeverNegative(const Linear &function) const;

  /// `tensor` at these indices, to which it is broadcast. Clones, lookups at linear indices and concatenations are
  /// followed to the elements that they copy.
  Access at(mlir::Value tensor, llvm::ArrayRef<Linear> indices) const;
  /// Empty unless a plain call computes the access, at linear indices.
  std::optional<Source> findSource(const Access &access) const;
  /// What `Masks` knows of an access.
  std::optional<Linear> evaluate(const Access &access) const;
  /// An access to int64, with its sums and differences taken apart.
  IntegerSum expand(const Access &access) const;
  /// `lhs + factor * rhs` of a call whose operands are int64 or integers; empty for other operands.
  std::optional<IntegerSum> combine(compute::BinaryOp call, llvm::ArrayRef<Linear> indices, int64_t factor) const;

private:
  bool isInside(const Linear &index, const Polynomial &size) const;
  std::optional<Access> followIndex(compute::IndexOp call, llvm::ArrayRef<Linear> indices) const;
  std::optional<Access> followCat(compute::CatOp call, Indices indices) const;

  Masks &masks;
  const compute::Bounds &bounds;
  Sizes loops;
};

} // namespace fsdpc
