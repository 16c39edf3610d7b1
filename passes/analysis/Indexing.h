#pragma once

// Which element of its source a view shows at each point of a nest of loops.

#include "passes/analysis/Polynomial.h"

namespace fsdpc {

using Sizes = llvm::SmallVector<Polynomial, 4>;

Sizes sizesOf(mlir::Value tensor);
Polynomial productOf(llvm::ArrayRef<Polynomial> sizes);

/// A function of the loops' counters: `offset` plus each counter times its step.
struct Linear {
  Polynomial offset;
  /// Missing steps are 0, and the last step is not.
  Sizes steps;

  static Linear counter(size_t loop);
  Polynomial stepOf(size_t loop) const { return loop < steps.size() ? steps[loop] : Polynomial(); }
  Linear operator+(const Linear &other) const;
  Linear operator*(const Polynomial &factor) const;
  bool operator==(const Linear &other) const = default;
  /// The function's value at the last point of the loops.
  Polynomial atEnd(llvm::ArrayRef<Polynomial> loops) const;
  /// Whether the offset and every step are at least 0 at every size.
  bool isNonNegative(const compute::Bounds &bounds) const;
};

/// A tensor as elements of `base`, which is no view, or one that changes the dtype.
struct Strided {
  explicit Strided(mlir::Value tensor);
  bool operator==(const Strided &other) const = default;

  mlir::Value base;
  Polynomial offset;
  Sizes sizes;
  /// A stride is 0 where the size is 1.
  Sizes strides;
};

/// The dimensions whose size is not 1, from the largest stride to the smallest. Empty unless the
/// elements fill their storage without gap or overlap.
std::optional<llvm::SmallVector<size_t>> findDenseOrder(const Strided &tensor);

/// The indices at which a dense tensor of these sizes, in that order, holds the element at `place`.
/// Empty if the indices are not linear, as when a loop runs across two dimensions.
std::optional<llvm::SmallVector<Linear, 4>> locate(const Linear &place, llvm::ArrayRef<Polynomial> loops,
                                                   llvm::ArrayRef<Polynomial> sizes, const compute::Bounds &bounds);

} // namespace fsdpc
