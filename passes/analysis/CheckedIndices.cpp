#include "passes/analysis/CheckedIndices.h"

#include "passes/analysis/Calls.h"

using namespace mlir;

namespace fsdpc {
namespace {

/// Their arguments start with a tensor, a dimension and indices.
constexpr StringLiteral kIndexAlong[] = {
    "aten.gather",      "aten.index_select", "aten.index_add",    "aten.index_add_",  "aten.index_copy",
    "aten.index_copy_", "aten.scatter.src",  "aten.scatter_.src", "aten.scatter_add", "aten.scatter_add_"};
/// Their arguments start with a tensor and a list of indices.
constexpr StringLiteral kIndexByList[] = {"aten.index.Tensor", "aten.index_put", "aten.index_put_"};

/// The size of a call's first argument along `dim`, which by default is the last; or null.
AffineExpr extentAlong(compute::CallOp call, Attribute dim) {
  const Value input = tensorOf(call, 0);
  const ArrayRef<AffineExpr> sizes = input ? compute::typeOf(input).getSizes() : ArrayRef<AffineExpr>();
  if (sizes.empty())
    return nullptr;
  const std::optional<size_t> number = dim ? dimOf(dim, sizes.size()) : sizes.size() - 1;
  return number ? sizes[*number] : nullptr;
}

} // namespace

std::optional<CheckedIndices::Fact> CheckedIndices::findRequired(compute::CallOp call) {
  if (auto grouped = dyn_cast<compute::GroupedMatmulOp>(*call); grouped && grouped.isOfRows())
    return Fact(grouped.getEnds(), compute::typeOf(grouped.getLhs()).getSizes()[grouped.sumsRows() ? 1 : 0],
                Range::Ends);
  if (llvm::is_contained(kIndexAlong, call.getCallee()) && tensorOf(call, 2))
    if (const AffineExpr extent = extentAlong(call, argumentOf(call, 1)))
      return Fact(tensorOf(call, 2), extent, Range::Positions);
  if (!llvm::is_contained(kIndexByList, call.getCallee()))
    return std::nullopt;
  const auto list = dyn_cast_or_null<ArrayAttr>(argumentOf(call, 1));
  if (!list || list.size() != 1 || !isa<compute::OperandAttr>(list[0]))
    return std::nullopt;
  // A mask would have to match the number of values too.
  const Value indices = compute::tensorsOf(call, 1).front();
  const AffineExpr extent = extentAlong(call, Builder(call.getContext()).getI64IntegerAttr(0));
  return extent && dtypeOf(indices).isInteger(64) ? std::optional(Fact(indices, extent, Range::Wrapping))
                                                  : std::nullopt;
}

void CheckedIndices::add(compute::CallOp call) {
  if (call.getConditionAttr())
    return;
  if (const std::optional<Fact> required = findRequired(call))
    facts.insert(*required);
  if (call.getCallee() == "aten.topk" && call.getNumResults() == 2)
    facts.insert({call.getResult(1), extentAlong(call, argumentOf(call, 2)), Range::Positions});
}

bool CheckedIndices::covers(compute::CallOp call) const {
  const std::optional<Fact> required = findRequired(call);
  if (!required)
    return false;
  const auto [indices, extent, range] = *required;
  return facts.contains(*required) || (range == Range::Wrapping && facts.contains({indices, extent, Range::Positions}));
}

} // namespace fsdpc
