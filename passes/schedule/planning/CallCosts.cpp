#include "passes/schedule/planning/CallCosts.h"

#include "passes/analysis/Calls.h"

using namespace mlir;

namespace fsdpc {
namespace {

using planner::Work;

/// A call, with its sizes as numbers.
class Sized {
public:
  Sized(compute::CallOp call, const compute::Bounds &bounds) : call(call), bounds(bounds) {}

  bool isNarrow() {
    return llvm::any_of(call.getInputs(),
                        [](Value input) { return dtypeOf(input).isBF16() || dtypeOf(input).isF16(); });
  }

  /// A negative dimension counts from the back. A dimension that the tensor lacks has the size 1.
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
  /// The bytes of these tensors, as if each were copied into a dense one.
  double denseBytes(ValueRange tensors) const {
    double total = 0;
    for (const Value tensor : tensors)
      total += elements(tensor) * static_cast<double>(compute::typeOf(tensor).getElementBytes());
    return total;
  }
  /// The bytes of these tensors, where an element that is broadcast counts once.
  double bytes(ValueRange tensors) const {
    double total = 0;
    for (const Value tensor : tensors)
      total +=
          std::min(denseBytes(tensor), static_cast<double>(bounds.getMaxBytes(compute::typeOf(tensor)).value_or(0)));
    return total;
  }

  /// The positions at which a convolution's filter is applied, in all samples.
  double positions(compute::ConvolutionOp convolution) const {
    const Value output = convolution.getOutput();
    return size(output, 0) * std::min(elements(output, 2), elements(convolution.getInput(), 2));
  }

private:
  compute::CallOp call;
  const compute::Bounds &bounds;
};

double attentionFlops(compute::AnyAttentionOp attention, Sized &sized) {
  // Forward has two matmuls. Backward has five, with the scores that it computes again.
  return 2 * sized.elements(attention.getQuery()) * sized.size(attention.getKey(), 2) *
         (attention.isBackward() ? 5 : 2) * (attention.isCausal() ? 0.5 : 1);
}

Work lossWork(compute::LinearCrossEntropyOp loss, Sized &sized, bool isGpu) {
  const Value input = loss.getInput();
  const Value weights = loss.getWeight();
  const double logits = sized.size(input, 0) * sized.size(weights, 1);
  const double chunks = std::ceil(sized.size(input, 0) / sized.size(loss.getChunk(), 0));
  const auto matmuls = static_cast<double>(std::min<size_t>(3, 1 + loss.getGradients().size()));
  const auto width = static_cast<double>(compute::typeOf(weights).getElementBytes());
  // The CPU's softmax passes once over memory, in f32. A GPU's reads the logits twice, and writes them once.
  return {Work::Kind::Matmul, matmuls * (sized.bytes(input) + (chunks * sized.bytes(weights)) + (logits * width)),
          2 * logits * sized.size(weights, 0) * matmuls, sized.isNarrow(), logits * (isGpu ? 3 * width : 8)};
}

bool isMatrix(Value tensor) {
  const SmallVector<AffineExpr> strides = compute::typeOf(tensor).getStrides();
  const ArrayRef<AffineExpr> inner = ArrayRef(strides).take_back(2);
  return llvm::is_contained(inner, 1) && !llvm::is_contained(inner, 0);
}

double temporaryBytes(compute::CallOp call, Sized &sized, const planner::Machine &machine) {
  if (call.getNumResults() == 0 || compute::kindOf(call) == compute::Kind::Kernel)
    return 0;
  const double inputs = sized.denseBytes(call.getInputs());
  const double results = sized.denseBytes(call.getResults());
  // The CPU's own kernels compute in f32.
  const double widened = !machine.isGpu && sized.isNarrow() ? 2 * (sized.bytes(call.getInputs()) + results) : 0;
  if (auto matmul = dyn_cast<compute::MatmulOp>(*call)) {
    double copies = 0;
    for (const Value factor : {matmul.getLhs(), matmul.getRhs()})
      copies += isMatrix(factor) ? 0 : sized.denseBytes(factor) * (widened > 0 ? 2 : 1);
    return copies + widened + (compute::typeOf(call.getResult(0)).isRowMajor() ? 0 : results);
  }
  if (isa<compute::LinearCrossEntropyOp>(*call))
    return widened;
  if (auto attention = dyn_cast<compute::AnyAttentionOp>(*call)) {
    double copies = 0;
    for (const Value input : call.getInputs())
      if (const auto strides = compute::typeOf(input).getStrides(); !strides.empty() && strides.back() != 1)
        copies += sized.denseBytes(input);
    // Each of the CPU's threads holds some keys and scores. ATen allocates its results, and sums in f32.
    const Value key = attention.getKey();
    const double perThread = 4 * (sized.size(key, 2) + 32) * ((5 * (sized.size(key, 3) + 32)) + 256);
    return copies + (machine.isGpu ? results + inputs : widened + (static_cast<double>(machine.threads) * perThread));
  }
  if (auto convolution = dyn_cast<compute::ConvolutionOp>(*call)) {
    // The libraries change the layout of all operands, or else unfold the input.
    const bool unfolds = !machine.isGpu && !dtypeOf(convolution.getInput()).isF32();
    return (2 * (inputs + results)) +
           (unfolds ? 8 * sized.positions(convolution) * sized.elements(convolution.getWeight(), 1) : 0);
  }
  if (auto rows = dyn_cast<compute::ScatterRowsOp>(*call))
    return (2 * sized.denseBytes(rows.getGradient())) + (machine.isGpu && !rows.getAddend() ? results : widened);
  if (call.getInputs().empty())
    return compute::hasProperty(call, compute::Streams) ? results : 2 * results;
  if (compute::hasProperty(call, compute::LooksUp))
    return results + (2 * sized.denseBytes(call.getInputs().drop_front()));
  if (compute::hasProperty(call, compute::Streams)) {
    // A sum into another dtype converts its input first.
    const Value input = call.getInputs().front();
    const Value result = call.getResult(0);
    const bool converts = dtypeOf(input) != dtypeOf(result) && sized.elements(result) != sized.elements(input);
    return results + (converts ? 8 * sized.elements(input) : widened);
  }
  return inputs + (2 * results) + widened;
}

} // namespace

Work workOf(compute::CallOp call, const compute::Bounds &bounds, bool isGpu) {
  Sized sized(call, bounds);
  const double results = sized.bytes(call.getResults());
  const double bytes = std::max(sized.bytes(call.getInputs()) + results, 1.0);
  if (call.getNumResults() == 0)
    return {Work::Kind::Streaming, bytes};
  if (auto matmul = dyn_cast<compute::MatmulOp>(*call))
    return {Work::Kind::Matmul, bytes, 2 * sized.elements(call.getResult(0)) * sized.size(matmul.getRhs(), -2),
            sized.isNarrow()};
  if (auto loss = dyn_cast<compute::LinearCrossEntropyOp>(*call))
    return lossWork(loss, sized, isGpu);
  if (auto attention = dyn_cast<compute::AnyAttentionOp>(*call))
    return {Work::Kind::Attention, bytes, attentionFlops(attention, sized), sized.isNarrow()};
  if (auto convolution = dyn_cast<compute::ConvolutionOp>(*call))
    return {Work::Kind::Matmul, bytes,
            2 * sized.positions(convolution) * sized.elements(convolution.getWeight()) *
                std::min(2U, call.getNumResults()),
            sized.isNarrow()};
  if (auto rows = dyn_cast<compute::ScatterRowsOp>(*call); rows && rows.getAddend())
    return {Work::Kind::Streaming, 3 * sized.bytes(rows.getGradient())};
  return {Work::Kind::Streaming, compute::hasProperty(call, compute::LooksUp) ? 2 * results : bytes};
}

int64_t workspaceOf(compute::CallOp call, const compute::Bounds &bounds, const planner::Machine &machine) {
  Sized sized(call, bounds);
  // The pool rounds sizes up by at most a quarter.
  return static_cast<int64_t>(std::min(temporaryBytes(call, sized, machine) * 1.25, 1e18));
}

} // namespace fsdpc
