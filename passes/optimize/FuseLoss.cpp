#include "passes/Builders.h"
#include "passes/Passes.h"
#include "passes/Patterns.h"
#include "passes/analysis/Aliases.h"
#include "passes/analysis/Calls.h"
#include "passes/analysis/Indexing.h"

using namespace mlir;

namespace fsdpc {

#define GEN_PASS_DEF_FUSELOSS
#include "passes/Passes.h.inc"

namespace {

/// How a target's chunks of logits are shaped.
struct Chunking {
  int64_t maxBytes;
  /// A chunk may always have this many rows, since each one passes over the weights and their gradient.
  int64_t rowsAllowed;
  int64_t rowMultiple;
  /// Each row is padded to a multiple of this many elements.
  int64_t columnMultiple;

  /// The fewest chunks that keep to the limit, all of about one size.
  int64_t rowsFor(int64_t rows, int64_t rowBytes) const {
    const int64_t limit = std::max(rowsAllowed, maxBytes / std::max<int64_t>(rowBytes, 1)) / rowMultiple * rowMultiple;
    const int64_t chunks = std::max<int64_t>(llvm::divideCeilSigned(rows, limit), 1);
    return std::min<int64_t>(rows, llvm::alignTo(llvm::divideCeilSigned(rows, chunks), rowMultiple));
  }
};

constexpr Chunking kCpuChunking = {.maxBytes = 8 << 20, .rowsAllowed = 256, .rowMultiple = 1, .columnMultiple = 1};
/// The weights' gradient takes 8 bytes of traffic for 2 flops per row, and an H100 does about 300 flops per byte. The
/// multiples are those of cuBLAS's tiles, and of the 128-byte alignment that it prefers.
constexpr Chunking kCudaChunking = {
    .maxBytes = 512 << 20, .rowsAllowed = 2048, .rowMultiple = 128, .columnMultiple = 64};

/// A projection and its loss, with the calls of backward that yield its gradients.
struct Head {
  Value input;
  Value weights;
  Value bias;
  Value seed;
  /// The calls for the input, the weights and the bias. One is null if nothing asks for its gradient.
  std::array<compute::CallOp, 3> gradients;
};

Strided transposed(Value matrix) {
  Strided seen(matrix);
  std::ranges::reverse(seen.sizes);
  std::ranges::reverse(seen.strides);
  return seen;
}

bool findProjection(Value logits, Head &head) {
  const Sizes sizes = sizesOf(logits);
  if (auto cast = findProducer<compute::CastOp>(logits); cast && hasOneConsumer(cast))
    logits = cast.getInput();
  auto matmul = findProducer<compute::MatmulOp>(logits);
  if (!matmul || !(matmul.isMm() || matmul.isAddmm()) || !hasOneConsumer(matmul) ||
      sizesOf(matmul.getResult(0)) != sizes)
    return false;
  head.input = matmul.getLhs();
  head.weights = matmul.getRhs();
  head.bias = matmul.getAddend();
  return compute::typeOf(head.weights).isStatic() && (dtypeOf(logits).isF32() || dtypeOf(logits).isBF16()) &&
         (!head.bias || sizesOf(head.bias) == Sizes{sizes[1]});
}

bool findGradients(Value ofLogits, Head &head) {
  const compute::TensorType type = compute::typeOf(ofLogits);
  if (auto cast = findOnlyConsumer<compute::CastOp>(ofLogits);
      cast && findWholeResult(cast.getInput()) && findWholeResult(cast.getResult(0)))
    ofLogits = cast.getResult(0);
  const Sizes sizes = sizesOf(head.input);
  const Polynomial classes(type.getSizes()[1]);
  for (OpOperand *use : getConsumers(ofLogits)) {
    auto matmul = dyn_cast<compute::MatmulOp>(use->getOwner());
    auto sum = dyn_cast<compute::SumOp>(use->getOwner());
    auto call = dyn_cast<compute::CallOp>(use->getOwner());
    const bool isLhs = matmul && matmul.isMm() && use == &matmul.getLhsMutable();
    if ((!sum && !isLhs) || !isPlain(call) || !findWholeResult(call.getResult(0)))
      return false;
    const Strided seen(use->get());
    const bool isWhole = findWholeResult(use->get()) && seen.sizes == Sizes{sizes[0], classes};
    const bool isTransposed =
        seen.offset == 0 && seen.sizes == Sizes{classes, sizes[0]} && seen.strides == Sizes{1, classes};
    const std::array matches = {matmul && isWhole && Strided(matmul.getRhs()) == transposed(head.weights),
                                matmul && isTransposed && Strided(matmul.getRhs()) == Strided(head.input),
                                sum && isWhole && head.bias && sum.getOnlyDim() == 0};
    const size_t which = llvm::find(matches, true) - matches.begin();
    if (which == matches.size() || head.gradients[which])
      return false;
    head.gradients[which] = call;
  }
  return true;
}

std::optional<Head> findHead(compute::NllLossOp loss) {
  Head head;
  auto softmax = findProducer<compute::SoftmaxOp>(loss.getInput());
  if (!softmax || !softmax.isLog() || loss.getClassWeights() || !loss.isSum() || !integerOf(loss.getIgnoredLabel()) ||
      !dtypeOf(loss.getLabels()).isInteger(64) || !dtypeOf(loss.getLoss()).isF32())
    return std::nullopt;
  const Value logs = softmax.getResult(0);
  if (sizesOf(logs).size() != 2 || sizesOf(logs) != sizesOf(loss.getInput()) || softmax.getDim() != 1 ||
      !findProjection(softmax.getInput(), head))
    return std::nullopt;
  if (loss.getTotalWeight().use_empty())
    return hasOneConsumer(softmax) ? std::optional(head) : std::nullopt;

  auto ofLoss = findOnlyConsumer<compute::NllLossBackwardOp>(loss.getTotalWeight());
  auto ofSoftmax = ofLoss ? findOnlyConsumer<compute::SoftmaxBackwardOp>(ofLoss.getResult(0)) : nullptr;
  if (!ofSoftmax || !ofSoftmax.isLog() || getConsumers(logs).size() != 3 ||
      findWholeResult(ofLoss.getInput()) != logs || findWholeResult(ofSoftmax.getOutput()) != logs ||
      ofSoftmax.getGradient() != ofLoss.getResult(0) || !findGradients(ofSoftmax.getResult(0), head))
    return std::nullopt;
  head.seed = ofLoss.getGradient();
  return head;
}

bool isOne(Value seed) {
  auto cast = findProducer<compute::CastOp>(seed);
  return cast ? isOne(cast.getInput()) : findProducer<compute::OnesOp>(seed) != nullptr;
}

/// `fused` is the gradient for a seed of 1, and for a parameter in f32.
void replaceGradient(PatternRewriter &rewriter, compute::CallOp old, Value fused, Value seed, Value ignoresAll) {
  if (auto cast = findOnlyConsumer<compute::CastOp>(old.getResult(0)); cast && findWholeResult(cast.getInput()) &&
                                                                       findWholeResult(cast.getResult(0)) &&
                                                                       dtypeOf(cast.getResult(0)) == dtypeOf(fused))
    old = cast;
  rewriter.setInsertionPoint(old);
  const Location loc = old.getLoc();
  const compute::TensorType type = compute::typeOf(old.getResult(0));
  if (!isOne(seed)) {
    // A mean over no labels has a seed of 1 / 0, which PyTorch never reads.
    const Attribute zero = rewriter.getF64FloatAttr(0);
    seed = createCall(rewriter, loc, "aten.masked_fill.Scalar", {seed, ignoresAll, zero}, seed.getType()).getResult(0);
    fused = createCall(rewriter, loc, "aten.mul.Tensor", {fused, seed}, fused.getType()).getResult(0);
  }
  fused = createView(rewriter, fused, type.withElementType(dtypeOf(fused)));
  rewriter.replaceAllOpUsesWith(old,
                                fused.getType() == type ? fused : createCast(rewriter, loc, fused, type).getResult(0));
}

/// The calls that the fused one replaces lie before and after `loss`, and are left dead.
LogicalResult fuseLoss(compute::NllLossOp loss, PatternRewriter &rewriter, const compute::Bounds &bounds,
                       const Chunking &chunking) {
  const std::optional<Head> head = findHead(loss);
  if (!head)
    return failure();
  const compute::TensorType weights = compute::typeOf(head->weights);
  const int64_t maxRows = bounds.getInterval(compute::typeOf(head->input).getSizes()[0])->high;
  const auto columns = static_cast<int64_t>(llvm::alignTo(weights.getShape()[1], chunking.columnMultiple));
  const int64_t chunkRows = chunking.rowsFor(maxRows, columns * weights.getElementBytes());
  const Type chunk = compute::TensorType::get(weights.getElementType(), {chunkRows, columns});
  std::array<bool, 3> wanted{};
  llvm::transform(head->gradients, wanted.begin(), [](compute::CallOp gradient) { return gradient != nullptr; });

  const Location loc = loss.getLoc();
  const Value labels = loss.getLabels();
  const Attribute ignored = loss.getIgnoredLabel();
  auto fused = compute::createLinearCrossEntropy(
      rewriter, loc,
      {.input = head->input, .weight = head->weights, .bias = head->bias, .labels = labels, .ignoredLabel = ignored},
      loss.getLoss().getType(), chunk, wanted);
  rewriter.replaceAllUsesWith(loss.getLoss(), fused.getLoss());
  const Type ofEach = compute::typeOf(labels).withElementType(rewriter.getI1Type()).asRowMajor();
  const Value isIgnored = createCall(rewriter, loc, "aten.eq.Scalar", {labels, ignored}, ofEach).getResult(0);
  const Value ignoresAll =
      createCall(rewriter, loc, "aten.all", {isIgnored}, compute::TensorType::get(rewriter.getI1Type(), {}))
          .getResult(0);
  for (unsigned next = 0; const compute::CallOp gradient : head->gradients)
    if (gradient)
      replaceGradient(rewriter, gradient, fused.getGradients()[next++], head->seed, ignoresAll);
  return success();
}

struct FuseLossPass : impl::FuseLossBase<FuseLossPass> {
  using Base::Base;

  void runOnOperation() override {
    const compute::Bounds bounds(getOperation());
    Chunking chunking = targetsCuda(getOperation()) ? kCudaChunking : kCpuChunking;
    if (chunkBytes > 0)
      chunking.maxBytes = chunkBytes;
    RewritePatternSet patterns(&getContext());
    addCallPattern<compute::NllLossOp>(patterns, [&](compute::NllLossOp loss, PatternRewriter &rewriter) {
      return fuseLoss(loss, rewriter, bounds, chunking);
    });
    const FrozenRewritePatternSet frozen(std::move(patterns));
    for (auto function : getOperation().getOps<fsdp::FuncOp>()) {
      walkAndApplyPatterns(function, frozen);
      eraseDeadOps(function);
    }
  }
};

} // namespace
} // namespace fsdpc
