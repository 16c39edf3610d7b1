#include "passes/partition/Parts.h"

using namespace mlir;

namespace fsdpc::partition {
namespace {

Polynomial sizeNamedBy(compute::DimOp dim) {
  return Polynomial(getAffineSymbolExpr(dim.getNumber(), dim.getContext()));
}

} // namespace

Parts::Parts(ModuleOp module, StringRef axis)
    : module(module), name(axis), count(fsdp::findDeclaration<fsdp::MeshOp>(module).getSize(axis)), known(module) {}

int64_t Parts::maximumOf(const Polynomial &size) const {
  const auto interval = known.getInterval(size.toExpr(ModuleOp(module).getContext()));
  return interval ? interval->high : INT64_MAX;
}

compute::DimOp Parts::declare(int64_t low, int64_t high) {
  auto builder = OpBuilder::atBlockBegin(module.getBody());
  for (Operation &op : *module.getBody())
    if (isa<fsdp::FormatOp, compute::DimOp>(op))
      builder.setInsertionPointAfter(&op);
  return compute::DimOp::create(builder, module.getLoc(), known.countDims(), low, high, nullptr, false, nullptr,
                                nullptr, nullptr, nullptr, nullptr);
}

int64_t Parts::declareComputed(int64_t high, int64_t typical) {
  compute::DimOp dim = declare(0, high);
  dim.setComputed(true);
  dim.setTypical(typical);
  known = compute::Bounds(module);
  return dim.getNumberAttr().getInt();
}

Polynomial Parts::index() {
  for (auto dim : module.getOps<compute::DimOp>())
    if (dim.getAxis() == name)
      return sizeNamedBy(dim);
  compute::DimOp dim = declare(0, count - 1);
  dim.setAxis(name);
  known = compute::Bounds(module);
  return sizeNamedBy(dim);
}

Polynomial Parts::minimum(const Polynomial &one, const Polynomial &other, int64_t low, int64_t high) {
  if (low == high)
    return low;
  MLIRContext *context = module.getContext();
  const auto first = compute::SizeAttr::get(context, one.toExpr(context));
  const auto second = compute::SizeAttr::get(context, other.toExpr(context));
  for (auto dim : module.getOps<compute::DimOp>())
    if (dim.getOneAttr() == first && dim.getOtherAttr() == second)
      return sizeNamedBy(dim);
  compute::DimOp dim = declare(low, high);
  dim.setOneAttr(first);
  dim.setOtherAttr(second);
  known = compute::Bounds(module);
  return sizeNamedBy(dim);
}

Parts::Run Parts::chunkOf(const Polynomial &extent, int64_t chunks, const Polynomial &number) {
  if (const std::optional<Polynomial> even = extent.dividedBy(chunks))
    return {number * *even, *even};
  const Polynomial chunk(extent.toExpr(module.getContext()).ceilDiv(chunks));
  const int64_t maxChunk = maximumOf(chunk);
  const int64_t maxFirst = std::min(maximumOf(number) * maxChunk, maximumOf(extent));
  const bool isConstant = extent.asConstant().has_value();
  const Polynomial first =
      isConstant && maxFirst < maximumOf(extent) ? number * chunk : minimum(number * chunk, extent, 0, maxFirst);
  const int64_t minSize = isConstant ? std::min(maxChunk, maximumOf(extent) - maxFirst) : 0;
  return {first, minimum(chunk, extent - first, minSize, isConstant && number.asConstant() ? minSize : maxChunk)};
}

SmallVector<Parts::Run, 2> Parts::runsOf(const Cut &cut) {
  const Polynomial own = index();
  if (!cut.isFolded)
    return {chunkOf(cut.extent, count, own)};
  return {chunkOf(cut.extent, 2 * count, own), chunkOf(cut.extent, 2 * count, Polynomial((2 * count) - 1) - own)};
}

Polynomial Parts::sizeOf(const Cut &cut) {
  const SmallVector<Run, 2> runs = runsOf(cut);
  if (runs.size() == 1)
    return runs[0].size;
  // As one dimension, the sum stays a factor of the sizes that it is multiplied into.
  const Polynomial sum = runs[0].size + runs[1].size;
  return sum.asConstant() ? sum : minimum(sum, cut.extent, 0, std::min(maximumOf(sum), maximumOf(cut.extent)));
}

} // namespace fsdpc::partition
