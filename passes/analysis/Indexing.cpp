#include "passes/analysis/Indexing.h"

using namespace mlir;

namespace fsdpc {
namespace {

Sizes convert(ArrayRef<AffineExpr> list) {
  return llvm::map_to_vector<4>(list, [](AffineExpr each) { return Polynomial(each); });
}

Linear trimmed(Linear linear) {
  while (!linear.steps.empty() && linear.steps.back() == 0)
    linear.steps.pop_back();
  return linear;
}

} // namespace

Sizes sizesOf(Value tensor) { return convert(compute::typeOf(tensor).getSizes()); }

Polynomial productOf(ArrayRef<Polynomial> sizes) { return llvm::product_of(sizes, Polynomial(1)); }

Linear Linear::counter(size_t loop) {
  Linear linear{0, Sizes(loop + 1)};
  linear.steps.back() = 1;
  return linear;
}

Linear Linear::operator+(const Linear &other) const {
  Linear sum{offset + other.offset, {}};
  for (size_t loop = 0; loop < std::max(steps.size(), other.steps.size()); ++loop)
    sum.steps.push_back(stepOf(loop) + other.stepOf(loop));
  return trimmed(sum);
}

Linear Linear::operator*(const Polynomial &factor) const {
  return trimmed(
      {offset * factor, llvm::map_to_vector<4>(steps, [&](const Polynomial &step) { return step * factor; })});
}

Polynomial Linear::atEnd(ArrayRef<Polynomial> loops) const {
  Polynomial value = offset;
  for (auto [step, size] : llvm::zip(steps, loops))
    value = value + (step * (size - 1));
  return value;
}

bool Linear::isNonNegative(const compute::Bounds &bounds) const {
  return offset.isNonNegative(bounds) &&
         llvm::all_of(steps, [&](const Polynomial &step) { return step.isNonNegative(bounds); });
}

Strided::Strided(Value tensor)
    : base(tensor), sizes(sizesOf(tensor)), strides(convert(compute::typeOf(tensor).getStrides())) {
  for (auto [size, stride] : llvm::zip_equal(sizes, strides))
    if (size == 1)
      stride = 0;
  const Type dtype = compute::typeOf(tensor).getElementType();
  while (auto view = base.getDefiningOp<compute::ViewOp>()) {
    if (view.getSource().getType().getElementType() != dtype)
      break;
    offset = offset + Polynomial(view.getOffsetElements());
    base = view.getSource();
  }
}

std::optional<SmallVector<size_t>> findDenseOrder(const Strided &tensor) {
  SmallVector<size_t> order;
  const size_t count = tensor.sizes.size() - llvm::count(tensor.sizes, 1);
  for (Polynomial stride = 1; order.size() < count; stride = stride * tensor.sizes[order.front()]) {
    const auto *found = llvm::find(tensor.strides, stride);
    if (found == tensor.strides.end() || stride == 0)
      return std::nullopt;
    order.insert(order.begin(), found - tensor.strides.begin());
  }
  return llvm::is_contained(tensor.sizes, 0) ? std::nullopt : std::optional(order);
}

std::optional<SmallVector<Linear, 4>> locate(const Linear &place, ArrayRef<Polynomial> loops,
                                             ArrayRef<Polynomial> sizes, const compute::Bounds &bounds) {
  SmallVector<Linear, 4> indices;
  Linear rest = place;
  for (size_t dim = 0; dim < sizes.size(); ++dim) {
    const Polynomial stride = productOf(sizes.drop_front(dim + 1));
    const auto constant = rest.offset.asConstant();
    Linear index{constant && stride.asConstant() ? Polynomial(*constant / *stride.asConstant())
                                                 : rest.offset.dividedBy(stride).value_or(0),
                 {}};
    for (const Polynomial &step : rest.steps)
      index.steps.push_back(step.dividedBy(stride).value_or(0));
    // However they were guessed, indices that are in range and add up to the place are the right ones.
    if (!index.isNonNegative(bounds) || !(sizes[dim] - 1 - index.atEnd(loops)).isNonNegative(bounds))
      return std::nullopt;
    rest = rest + (index * (stride * -1));
    indices.push_back(trimmed(index));
  }
  return rest == Linear() ? std::optional(indices) : std::nullopt;
}

} // namespace fsdpc
