#pragma once

// How a tensor is split over the ranks of one axis. Views see storage through any strides, so a sharding belongs to the
// storage, and each view either shows it in one of its dimensions or cannot be split.

#include "passes/analysis/Indexing.h"

namespace fsdpc::partition {

/// Sees a range, such as a dimension or a tensor's storage, as [outer, extent, inner], and splits the middle. So one
/// cut can take the same heads from each third of a fused projection, or the same tokens from each sample.
struct Cut {
  Polynomial extent = 1;
  Polynomial inner = 1;
  /// Whether a rank has two chunks, one from each end, as `fsdp.shuffle` describes.
  bool isFolded = false;

  Polynomial period() const { return extent * inner; }
  Cut times(const Polynomial &stride) const { return {extent, inner * stride, isFolded}; }
  /// The same cut of a range whose elements are blocks of this size. Empty if it cuts through one.
  std::optional<Cut> inBlocksOf(const Polynomial &size) const;
  /// A cut that divides evenly is made as coarse as it can be, so that equal cuts compare equal.
  Cut canonical(int64_t ranks) const;
  /// What is left of `size`, a multiple of the extent, on a rank that has `part` of that.
  Polynomial shrink(const Polynomial &size, const Polynomial &part) const;
  bool operator==(const Cut &) const = default;
};

struct DimCut {
  size_t dim = 0;
  Cut cut;
};

/// The dimension of a view that runs through the whole of a cut of its storage, if no other depends on that.
std::optional<DimCut> findDimCut(const Strided &view, const Cut &ofStorage, const compute::Bounds &bounds);
/// The cut of the storage that splits this dimension, if there is one and the storage is dense.
std::optional<Cut> findStorageCut(const Strided &view, const DimCut &wanted, const compute::Bounds &bounds);
/// A view on a rank that has `part` of a cut of the storage. `findDimCut` must have given `dim`.
Strided shrinkView(Strided view, const Cut &ofStorage, size_t dim, const Polynomial &part);

/// What each rank has of a tensor.
struct Sharding {
  enum class Kind : uint8_t {
    Whole,
    Split,
    /// The tensor is the sum of what the ranks have.
    Partial,
  };
  Kind kind = Kind::Whole;
  /// Of the storage, if that is split.
  Cut cut = {};

  /// That of a parameter of these sizes, which is in slabs over so many ranks.
  static Sharding ofSlabs(llvm::ArrayRef<Polynomial> sizes, int64_t ranks) {
    return {Kind::Split, Cut{sizes[0], productOf(sizes.drop_front())}.canonical(ranks)};
  }
  bool operator==(const Sharding &) const = default;
};

} // namespace fsdpc::partition
