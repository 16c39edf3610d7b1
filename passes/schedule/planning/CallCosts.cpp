#include "passes/schedule/planning/CallCosts.h"

#include "passes/analysis/Calls.h"
#include "passes/analysis/Indexing.h"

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
  /// Empty if `size` is null or has no bound. It is the largest or, if it differs between the ranks, their mean.
  std::optional<double> typical(AffineExpr size) const {
    const auto interval = size ? bounds.getInterval(size) : std::nullopt;
    if (!interval)
      return std::nullopt;
    return static_cast<double>(interval->high + (bounds.isDerived(size) ? interval->low : interval->high)) / 2;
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

/// The share of the scores that causality and the window leave. Groups and padding are data, and may leave all of it.
double visibleShare(compute::AnyAttentionOp attention, Sized &sized) {
  const double queries = sized.size(attention.getQuery(), 2);
  const double keys = sized.size(attention.getKey(), 2);
  // The area of the scores whose key comes more than `side` after the query; with the sizes swapped, before it.
  const auto beyond = [](double side, double rows, double columns) {
    const auto triangle = [](double edge) { return edge > 0 ? edge * edge / 2 : 0; };
    return triangle(columns - side) - triangle(columns - side - rows) - triangle(-side) + triangle(-side - rows);
  };
  const compute::Visibility visibility = attention.getVisibility();
  const double after = std::min(sized.typical(visibility.after).value_or(keys), visibility.isCausal ? 0 : keys);
  const double before = sized.typical(visibility.before).value_or(queries);
  const double hidden = beyond(after, queries, keys) + beyond(before + 1, keys, queries);
  return std::max(0.0, 1 - (hidden / std::max(1.0, queries * keys)));
}

double attentionFlops(compute::AnyAttentionOp attention, Sized &sized) {
  // Forward has two matmuls. Backward has five, with the scores that it computes again.
  return 2 * sized.elements(attention.getQuery()) * sized.size(attention.getKey(), 2) *
         (attention.isBackward() ? 5 : 2) * visibleShare(attention, sized);
}

/// What groups and a window take beside the kernel's own workspace.
double visibilityBytes(compute::AnyAttentionOp attention, Sized &sized, bool isGpu) {
  const compute::Visibility visibility = attention.getVisibility();
  const Value query = attention.getQuery();
  // The CPU notes a range of keys for each query.
  if (!isGpu)
    return visibility.queryGroups ? 24 * sized.elements(visibility.queryGroups) : 0;
  // A GPU builds masks and a bias for a tile of queries. Heads share them, unless the mask is not broadcast.
  constexpr double kTileQueries = 512;
  const bool isPerHead = visibility.mask && Strided(visibility.mask).strides[1] != 0;
  const double perKey =
      8 * sized.size(query, 0) * (isPerHead ? sized.size(query, 1) : 1) * std::min(kTileQueries, sized.size(query, 2));
  const double keys = sized.size(attention.getKey(), 2);
  // Flash attention's backward pads each document's f32 gradient, to at most five times the tokens in all.
  if (visibility.queryGroups && attention.isBackward())
    return std::max(perKey * keys, 20 * sized.elements(query));
  if (visibility.queryGroups || visibility.before || visibility.after)
    return perKey * keys;
  // A mask alone is expanded only for cuDNN, in a batch whose queries fit one tile.
  const bool isSquare = sizesOf(query)[2] == sizesOf(attention.getKey())[2];
  return visibility.mask ? perKey * (isSquare ? std::min(kTileQueries, keys) : keys) : 0;
}

double attentionBytes(compute::AnyAttentionOp attention, Sized &sized, const planner::Machine &machine,
                      double widened) {
  double copies = 0;
  double operands = sized.denseBytes(attention.getResults());
  for (const Value input : attention.getInputs()) {
    const bool isMask = input == attention.getMask();
    // A mask that is broadcast along the queries stays so. Any other may become a dense bias.
    const bool staysBroadcast = isMask && Strided(input).strides[2] == 0;
    const double bytes = staysBroadcast ? 4 * sized.elements(input) / sized.size(input, 2) : sized.denseBytes(input);
    operands += bytes;
    if (const auto strides = compute::typeOf(input).getStrides(); !strides.empty() && strides.back() != 1)
      copies += bytes;
  }
  // Each of the CPU's threads holds some keys and scores. ATen allocates its results, and sums in f32.
  const Value key = attention.getKey();
  const double perThread = 4 * (sized.size(key, 2) + 80) * ((5 * (sized.size(key, 3) + 32)) + 96);
  return copies + visibilityBytes(attention, sized, machine.isGpu) +
         (machine.isGpu ? operands : widened + (static_cast<double>(machine.threads) * perThread));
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
  // Some of the CPU's kernels take copies in f32. Matmuls do so only with a library, which is chosen at run time.
  const double widened = !machine.isGpu && sized.isNarrow() ? 2 * (sized.bytes(call.getInputs()) + results) : 0;
  if (auto matmul = dyn_cast<compute::MatmulOp>(*call)) {
    double copies = 0;
    for (const Value factor : {matmul.getLhs(), matmul.getRhs()})
      copies += isMatrix(factor) ? 0 : sized.denseBytes(factor) * (widened > 0 ? 2 : 1);
    return copies + widened + (compute::typeOf(call.getResult(0)).isRowMajor() ? 0 : results);
  }
  // The loss widens its matrices in parts.
  if (isa<compute::LinearCrossEntropyOp>(*call))
    return std::min<double>(widened, 16 << 20);
  if (auto attention = dyn_cast<compute::AnyAttentionOp>(*call))
    return attentionBytes(attention, sized, machine, dtypeOf(attention.getQuery()).isBF16() ? 0 : widened);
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
    return {Work::Kind::Matmul,
            bytes,
            2 * sized.elements(call.getResult(0)) * sized.size(matmul.getRhs(), -2),
            sized.isNarrow(),
            0,
            {sized.size(matmul.getLhs(), -2), sized.size(matmul.getRhs(), -1), sized.size(matmul.getRhs(), -2),
             sized.size(matmul.getRhs(), -3)}};
  if (auto grouped = dyn_cast<compute::GroupedMatmulOp>(*call); grouped && grouped.isOfRows()) {
    const double groups = std::max(sized.size(grouped.getEnds(), 0), 1.0);
    Work::Shape shape{sized.size(grouped.getLhs(), 0), sized.size(grouped.getRhs(), -1),
                      sized.size(grouped.getLhs(), 1), groups};
    (grouped.sumsRows() ? shape.depth : shape.rows) /= groups;
    return {Work::Kind::Matmul, bytes, 2 * shape.rows * shape.columns * shape.depth * groups,
            sized.isNarrow(),   0,     shape};
  }
  if (auto loss = dyn_cast<compute::LinearCrossEntropyOp>(*call))
    return lossWork(loss, sized, isGpu);
  if (auto attention = dyn_cast<compute::AnyAttentionOp>(*call)) {
    const compute::Visibility seen = attention.getVisibility();
    return {.kind = Work::Kind::Attention,
            .bytes = bytes,
            .flops = attentionFlops(attention, sized),
            .isNarrow = sized.isNarrow(),
            .isWindowed = seen.before || seen.after || seen.queryGroups};
  }
  if (auto convolution = dyn_cast<compute::ConvolutionOp>(*call))
    return {Work::Kind::Matmul, bytes,
            2 * sized.positions(convolution) * sized.elements(convolution.getWeight()) *
                std::min(2U, call.getNumResults()),
            sized.isNarrow()};
  if (auto rows = dyn_cast<compute::ScatterRowsOp>(*call); rows && rows.getAddend())
    return {Work::Kind::Streaming, 3 * sized.bytes(rows.getGradient())};
  // These take only the type of their operand.
  if (call.getCallee().ends_with("_like") || call.getCallee().starts_with("aten.new_"))
    return {Work::Kind::Streaming, std::max(results, 1.0)};
  return {Work::Kind::Streaming, compute::hasProperty(call, compute::LooksUp) ? 2 * results : bytes};
}

planner::Shuffle describeShuffle(fsdp::Asynchronous op, const compute::Bounds &bounds) {
  auto shuffle = dyn_cast<fsdp::ShuffleOp>(op.getOperation());
  const fsdp::ProcessGroup group = fsdp::findDeclaration<fsdp::MeshOp>(op->getParentOfType<ModuleOp>())
                                       .getGroupAlong(shuffle ? shuffle.getAxis() : StringRef(fsdp::kExpertAxis));
  const auto result = cast<compute::TensorType>(cast<fsdp::PendingType>(op->getResult(0).getType()).getTypes()[0]);
  return {static_cast<double>(bounds.getMaxBytes(result).value_or(0)), group.size, group.stride,
          !shuffle || shuffle.getSplit().has_value()};
}

int64_t workspaceOf(compute::CallOp call, const compute::Bounds &bounds, const planner::Machine &machine) {
  Sized sized(call, bounds);
  // The pool rounds sizes up by at most a quarter.
  return static_cast<int64_t>(std::min(temporaryBytes(call, sized, machine) * 1.25, 1e18));
}

} // namespace fsdpc
