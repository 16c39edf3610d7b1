#include "passes/partition/Cuts.h"

using namespace mlir;

namespace fsdpc::partition {
namespace {

/// The whole periods in an offset.
Polynomial periodsIn(const Polynomial &offset, const Polynomial &period) {
  const std::optional<int64_t> elements = offset.asConstant();
  const std::optional<int64_t> size = period.asConstant();
  return elements && size ? Polynomial(*elements / *size) : offset.dividedBy(period).value_or(0);
}

} // namespace

std::optional<Cut> Cut::inBlocksOf(const Polynomial &size) const {
  const std::optional<Polynomial> blocks = inner.dividedBy(size);
  return blocks ? std::optional(Cut{extent, *blocks, isFolded}) : std::nullopt;
}

Cut Cut::canonical(int64_t ranks) const {
  const int64_t chunks = isFolded ? 2 * ranks : ranks;
  const std::optional<Polynomial> chunk = extent.dividedBy(chunks);
  return chunk ? Cut{chunks, inner * *chunk, isFolded} : *this;
}

Polynomial Cut::shrink(const Polynomial &size, const Polynomial &part) const {
  return size.dividedBy(extent).value_or(0) * part;
}

std::optional<DimCut> findDimCut(const Strided &view, const Cut &ofStorage, const compute::Bounds &bounds) {
  const Polynomial period = ofStorage.period();
  if (period == 0)
    return std::nullopt;
  std::optional<DimCut> found;
  // The last element that the view reaches by its offset and by the dimensions that lie within the cut one.
  Polynomial reach = view.offset - (periodsIn(view.offset, period) * period);
  for (auto [dim, size, stride] : llvm::enumerate(view.sizes, view.strides)) {
    if (stride.dividedBy(period))
      continue;
    if (const auto cut = ofStorage.inBlocksOf(stride); cut && !found && size.dividedBy(cut->period()))
      found = DimCut{dim, *cut};
    else
      reach = reach + ((size - 1) * stride);
  }
  return found && (view.strides[found->dim] - 1 - reach).isNonNegative(bounds) ? found : std::nullopt;
}

std::optional<Cut> findStorageCut(const Strided &view, const DimCut &wanted, const compute::Bounds &bounds) {
  const Cut cut = wanted.cut.times(view.strides[wanted.dim]);
  const Strided storage(view.base);
  const std::optional<DimCut> seen = findDimCut(view, cut, bounds);
  const bool isDense = findDenseOrder(storage) && productOf(storage.sizes).dividedBy(cut.period());
  return seen && seen->dim == wanted.dim && isDense ? std::optional(cut) : std::nullopt;
}

Strided shrinkView(Strided view, const Cut &ofStorage, size_t dim, const Polynomial &part) {
  const Polynomial period = ofStorage.period();
  for (Polynomial &stride : view.strides)
    if (stride.dividedBy(period))
      stride = ofStorage.shrink(stride, part);
  view.sizes[dim] = ofStorage.shrink(view.sizes[dim], part);
  view.offset = view.offset - (periodsIn(view.offset, period) * (ofStorage.extent - part) * ofStorage.inner);
  return view;
}

} // namespace fsdpc::partition
