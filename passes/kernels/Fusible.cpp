#include "passes/kernels/Fusible.h"

#include "passes/analysis/Calls.h"
#include "passes/kernels/Elementwise.h"

using namespace mlir;

namespace fsdpc {
namespace {

/// A row is summed in 16 runs, one element after the other. Longer ones lose too much that way.
constexpr int64_t kLongestRow = 1 << 18;

/// So far, operands have a stride for each of the result's dimensions.
struct Draft {
  Fusible fusible;
  Strided result;
  std::optional<size_t> joinedDim;

  /// Broadcasts it to the result, apart from the joined dimension.
  bool add(const Strided &input) {
    if (input.sizes.size() > result.sizes.size())
      return false;
    const size_t missing = result.sizes.size() - input.sizes.size();
    for (auto [dim, size] : llvm::enumerate(input.sizes))
      if (size != 1 && size != result.sizes[missing + dim] && missing + dim != joinedDim)
        return false;
    fusible.operands.push_back({input.base, input.offset, Sizes(missing)});
    llvm::append_range(fusible.operands.back().strides, input.strides);
    return true;
  }

  bool addReduced(compute::CallOp call, const compute::Bounds &bounds) {
    Strided input(call.getInputs()[0]);
    const Type dtype = dtypeOf(call.getResult(0));
    const std::optional<size_t> dim = dimOf(argumentOf(call, 1), input.sizes.size());
    if (!dim || input.strides[*dim] != 1 || dtype != dtypeOf(input.base) || !(dtype.isF32() || dtype.isBF16()) ||
        productOf(result.sizes) == 1)
      return false;
    const Polynomial length = std::exchange(input.sizes[*dim], 1);
    const auto interval = bounds.getInterval(length.toExpr(call.getContext()));
    if (!interval || interval->low < 1 || interval->high > kLongestRow ||
        (call.getCallee() == "aten.mean.dim" && !length.asConstant()))
      return false;
    input.strides[*dim] = 0;
    if (input.sizes.size() > result.sizes.size()) {
      input.sizes.erase(input.sizes.begin() + *dim);
      input.strides.erase(input.strides.begin() + *dim);
    }
    fusible.kind = Fusible::Kind::Reduction;
    fusible.loops = {length};
    return add(input);
  }

  bool addJoined(compute::CallOp call, std::optional<size_t> dim, std::optional<int64_t> start) {
    fusible.kind = Fusible::Kind::Join;
    joinedDim = dim;
    if (!dim || !start || *start < 0 || result.sizes[*dim].asConstant().value_or(1) == 1 ||
        !isKernelDtype(dtypeOf(result.base)))
      return false;
    for (const Value tensor : call.getInputs()) {
      const Strided input(tensor);
      if (input.sizes.size() != result.sizes.size() || !input.sizes[*dim].asConstant() ||
          dtypeOf(tensor) != dtypeOf(result.base) || !add(input))
        return false;
      fusible.operands.back().start = *start;
      fusible.operands.back().end = *start += *input.sizes[*dim].asConstant();
    }
    return true;
  }

  bool addOperands(compute::CallOp call, const compute::Bounds &bounds) {
    const StringRef callee = call.getCallee();
    const size_t rank = result.sizes.size();
    if (isElementwise(call))
      return isFill(call) || (productOf(result.sizes) != 1 &&
                              llvm::all_of(call.getInputs(), [&](Value input) { return add(Strided(input)); }));
    if (call.getInputs().empty() || rank == 0)
      return false;
    if (callee == "aten.sum.dim_IntList" || callee == "aten.mean.dim" || callee == "aten.amax")
      return addReduced(call, bounds);
    if (callee == "aten.cat")
      return addJoined(call, argumentOf(call, 1) ? dimOf(argumentOf(call, 1), rank) : 0, 0);
    // Its arguments are (gradient, sizes, dimension, start, end, step).
    return callee == "aten.slice_backward" && integerOf(argumentOf(call, 5)) == 1 &&
           addJoined(call, dimOf(argumentOf(call, 2), rank), integerOf(argumentOf(call, 3)));
  }

  void mergeAxes(ArrayRef<size_t> order) {
    SmallVector<size_t> innermost;
    for (const size_t dim : order) {
      const auto continues = [&](const Fusible::Operand &operand) {
        return operand.strides[innermost.back()] == operand.strides[dim] * result.sizes[dim];
      };
      if (innermost.empty() || dim == joinedDim || innermost.back() == joinedDim ||
          !llvm::all_of(fusible.operands, continues)) {
        innermost.emplace_back();
        fusible.axes.emplace_back(1);
      }
      innermost.back() = dim;
      fusible.axes.back() = fusible.axes.back() * result.sizes[dim];
      fusible.joinedAxis = dim == joinedDim ? innermost.size() - 1 : fusible.joinedAxis;
    }
    for (Fusible::Operand &operand : fusible.operands)
      operand.strides = llvm::map_to_vector<4>(innermost, [&](size_t dim) { return operand.strides[dim]; });
  }
};

/// Matches a sum of a dense tensor over all its dimensions but the innermost.
std::optional<Fusible> findColumnSum(compute::CallOp call, const compute::Bounds &bounds) {
  auto dims = dyn_cast_if_present<ArrayAttr>(argumentOf(call, 1));
  if (call.getCallee() != "aten.sum.dim_IntList" || call.getInputs().size() != 1 || !dims)
    return std::nullopt;
  const Strided input(call.getInputs()[0]);
  const Strided result(call.getResult(0));
  const Type dtype = dtypeOf(result.base);
  const auto order = findDenseOrder(input);
  if (!order || order->size() < 2 || dtype != dtypeOf(input.base) || !(dtype.isF32() || dtype.isBF16()))
    return std::nullopt;
  Fusible sum{call, Fusible::Kind::ColumnSum, {input.sizes[order->back()]}, {{input.base, input.offset, {1}}}, 0, {}};
  for (const size_t dim : *order) {
    if (llvm::any_of(dims, [&](Attribute each) { return dimOf(each, input.sizes.size()) == dim; }) ==
        (dim == order->back()))
      return std::nullopt;
    sum.loops.push_back(input.sizes[dim]);
  }
  const auto rows = bounds.getInterval(productOf(ArrayRef(sum.loops).drop_back()).toExpr(call.getContext()));
  if (!sum.axes[0].asConstant() || !findDenseOrder(result) || !rows || rows->high < 2 * kMinRowsInSum)
    return std::nullopt;
  return sum;
}

} // namespace

std::optional<Fusible> Fusible::of(compute::CallOp call, const compute::Bounds &bounds, bool isGpu) {
  if (!isPlain(call) || call.getNumResults() != 1)
    return std::nullopt;
  if (std::optional<Fusible> sum = isGpu ? findColumnSum(call, bounds) : std::nullopt)
    return sum;
  Draft draft{{}, Strided(call.getResult(0)), std::nullopt};
  draft.fusible.call = call;
  const auto order = findDenseOrder(draft.result);
  if (!order || !draft.addOperands(call, bounds))
    return std::nullopt;
  draft.mergeAxes(*order);
  for (const size_t dim : llvm::reverse(*order))
    draft.fusible.loops.insert(draft.fusible.loops.begin(), draft.result.sizes[dim]);
  return draft.fusible;
}

} // namespace fsdpc
