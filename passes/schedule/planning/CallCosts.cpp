#include "passes/schedule/planning/CallCosts.h"

#include "passes/Passes.h"
#include "passes/analysis/Calls.h"

using namespace mlir;

namespace fsdpc {
namespace {

using planner::Work;

enum class Family : uint8_t { Kernel, Product, Loss, Attention, Convolution, Lookup, Scatter, Stream, Other };

/// A call, with its sizes as numbers.
class Sized {
public:
  Sized(compute::CallOp call, const compute::Bounds &bounds)
      : call(call), bounds(bounds), name(call.getCallee().split('.').second.split('.').first) {}

  Family family() {
    const auto isAny = [&](std::initializer_list<StringRef> names) { return llvm::is_contained(names, name); };
    const size_t inputs = call.getInputs().size();
    if (call.getCallee() == kKernelCallee || call.getNumResults() == 0)
      return Family::Kernel;
    if (isAny({"mm", "addmm", "bmm", "baddbmm", "product", "add_product"}) && inputs >= 2)
      return Family::Product;
    if (name == "linear_cross_entropy" && inputs >= 2 && call.getNumResults() >= 3)
      return Family::Loss;
    if (call.getCallee().starts_with("fsdpc.") && name.contains("attention") && inputs >= 3)
      return Family::Attention;
    if (isAny({"convolution", "convolution_backward"}) && inputs >= (isBackward() ? 3U : 2U))
      return Family::Convolution;
    if (isAny({"embedding", "index_select", "gather", "index"}))
      return Family::Lookup;
    if (isAny({"add_rows", "embedding_dense_backward"}) && inputs >= 2)
      return Family::Scatter;
    return isAny({"sum", "mean", "amax", "clone", "_to_copy", "cat"}) ? Family::Stream : Family::Other;
  }

  bool isBackward() const { return name.ends_with("_backward"); }
  bool addsRows() const { return name == "add_rows"; }
  bool isNarrow() {
    return !call.getInputs().empty() && llvm::any_of(call.getInputs(), [](Value input) {
      return dtypeOf(input).isBF16() || dtypeOf(input).isF16();
    });
  }

  /// A negative dimension counts from the back. One that the tensor lacks has the size 1.
  double size(Value tensor, int64_t dim) const {
    const ArrayRef<AffineExpr> sizes = compute::typeOf(tensor).getSizes();
    dim += dim < 0 ? std::ssize(sizes) : 0;
    const auto interval = dim >= 0 && dim < std::ssize(sizes) ? bounds.getInterval(sizes[dim]) : std::nullopt;
    return interval ? static_cast<double>(interval->high) : 1;
  }
  double elements(Value tensor, int64_t firstDim = 0) const {
    double count = 1;
    for (int64_t dim = firstDim; dim < std::ssize(compute::typeOf(tensor).getSizes()); ++dim)
      count *= size(tensor, dim);
    return count;
  }
  /// As if each were copied into a dense tensor.
  double denseBytes(ValueRange tensors) const {
    double total = 0;
    for (const Value tensor : tensors)
      total += elements(tensor) * static_cast<double>(compute::typeOf(tensor).getElementBytes());
    return total;
  }
  /// What is broadcast counts once.
  double bytes(ValueRange tensors) const {
    double total = 0;
    for (const Value tensor : tensors)
      total +=
          std::min(denseBytes(tensor), static_cast<double>(bounds.getMaxBytes(compute::typeOf(tensor)).value_or(0)));
    return total;
  }

  /// Backward calls take a gradient before the operands of forward.
  Value operand(size_t number) { return call.getInputs()[number + (isBackward() ? 1 : 0)]; }

  /// Of a convolution: the positions at which its filter is applied, in all samples.
  double positions() {
    const Value output = isBackward() ? call.getInputs()[0] : call.getResult(0);
    return size(output, 0) * std::min(elements(output, 2), elements(operand(0), 2));
  }

private:
  compute::CallOp call;
  const compute::Bounds &bounds;
  StringRef name;
};

double attentionFlops(compute::CallOp call, Sized &sized) {
  const bool isCausal = llvm::is_contained(call.getArguments(), BoolAttr::get(call.getContext(), true));
  // Two products in forward. Backward has five, with the scores that it computes again.
  return 2 * sized.elements(sized.operand(0)) * sized.size(sized.operand(1), 2) * (sized.isBackward() ? 5 : 2) *
         (isCausal ? 0.5 : 1);
}

Work lossWork(compute::CallOp call, Sized &sized, bool isGpu) {
  const Value input = call.getInputs()[0];
  const Value weights = call.getInputs()[1];
  const double logits = sized.size(input, 0) * sized.size(weights, 1);
  const double chunks = std::ceil(sized.size(input, 0) / sized.size(call.getResult(1), 0));
  const double products = std::min(3U, call.getNumResults() - 2);
  const auto width = static_cast<double>(compute::typeOf(weights).getElementBytes());
  // The CPU's softmax passes once over memory, in f32. A GPU's reads the logits twice, and writes them once.
  return {Work::Kind::Product, products * (sized.bytes(input) + (chunks * sized.bytes(weights)) + (logits * width)),
          2 * logits * sized.size(weights, 0) * products, sized.isNarrow(), logits * (isGpu ? 3 * width : 8)};
}

bool isMatrix(Value tensor) {
  const SmallVector<AffineExpr> strides = compute::typeOf(tensor).getStrides();
  const ArrayRef<AffineExpr> inner = ArrayRef(strides).take_back(2);
  return llvm::is_contained(inner, 1) && !llvm::is_contained(inner, 0);
}

} // namespace

Work workOf(compute::CallOp call, const compute::Bounds &bounds, bool isGpu) {
  Sized sized(call, bounds);
  const double results = sized.bytes(call.getResults());
  const double bytes = std::max(sized.bytes(call.getInputs()) + results, 1.0);
  switch (sized.family()) {
  case Family::Product:
    return {Work::Kind::Product, bytes, 2 * sized.elements(call.getResult(0)) * sized.size(call.getInputs().back(), -2),
            sized.isNarrow()};
  case Family::Loss:
    return lossWork(call, sized, isGpu);
  case Family::Attention:
    return {Work::Kind::Attention, bytes, attentionFlops(call, sized), sized.isNarrow()};
  case Family::Convolution:
    return {Work::Kind::Product, bytes,
            2 * sized.positions() * sized.elements(sized.operand(1)) * std::min(2U, call.getNumResults()),
            sized.isNarrow()};
  case Family::Lookup:
    return {Work::Kind::Streaming, 2 * results};
  case Family::Scatter:
    return {Work::Kind::Streaming, sized.addsRows() ? 3 * sized.bytes(call.getInputs()[1]) : bytes};
  default:
    return {Work::Kind::Streaming, bytes};
  }
}

int64_t workspaceOf(compute::CallOp call, const compute::Bounds &bounds, const planner::Machine &machine) {
  Sized sized(call, bounds);
  const double inputs = sized.denseBytes(call.getInputs());
  const double results = sized.denseBytes(call.getResults());
  // The CPU's own kernels compute in f32.
  const double widened = !machine.isGpu && sized.isNarrow() ? 2 * (sized.bytes(call.getInputs()) + results) : 0;
  double bytes = 0;
  switch (sized.family()) {
  case Family::Kernel:
    break;
  case Family::Product:
    for (const Value factor : call.getInputs().take_back(2))
      bytes += isMatrix(factor) ? 0 : sized.denseBytes(factor) * (widened > 0 ? 2 : 1);
    bytes += widened + (compute::typeOf(call.getResult(0)).isRowMajor() ? 0 : results);
    break;
  case Family::Loss:
    bytes = widened;
    break;
  case Family::Attention:
    for (const Value input : call.getInputs())
      bytes += compute::typeOf(input).getStrides().empty() || compute::typeOf(input).getStrides().back() == 1
                   ? 0
                   : sized.denseBytes(input);
    // Each of the CPU's threads holds some keys and scores. ATen allocates its results, and sums in f32.
    bytes += machine.isGpu
                 ? results + inputs
                 : widened + (static_cast<double>(machine.threads) * 4 * (sized.size(sized.operand(1), 2) + 32) *
                              ((5 * (sized.size(sized.operand(1), 3) + 32)) + 256));
    break;
  case Family::Convolution:
    // The libraries change the layout of all operands, or else unfold the input.
    bytes = (2 * (inputs + results)) + (machine.isGpu || dtypeOf(sized.operand(0)).isF32()
                                            ? 0
                                            : 8 * sized.positions() * sized.elements(sized.operand(1), 1));
    break;
  case Family::Scatter:
    bytes = (2 * sized.denseBytes(call.getInputs()[sized.addsRows() ? 1 : 0])) +
            (machine.isGpu && !sized.addsRows() ? results : widened);
    break;
  case Family::Lookup:
    bytes = results + (2 * sized.denseBytes(call.getInputs().drop_front()));
    break;
  case Family::Stream:
    // A sum into another dtype converts its input first.
    bytes = results + (call.getInputs().empty() || dtypeOf(call.getInputs()[0]) == dtypeOf(call.getResult(0)) ||
                               sized.elements(call.getResult(0)) == sized.elements(call.getInputs()[0])
                           ? widened
                           : 8 * sized.elements(call.getInputs()[0]));
    break;
  case Family::Other:
    bytes = inputs + (2 * results) + widened;
  }
  // The pool rounds sizes up by at most a quarter.
  return static_cast<int64_t>(std::min(bytes * 1.25, 1e18));
}

} // namespace fsdpc
