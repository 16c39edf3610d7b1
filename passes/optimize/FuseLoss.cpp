#include "passes/Builders.h"
#include "passes/Passes.h"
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
  /// Of the input, the weights and the bias. Each may be null.
  std::array<compute::CallOp, 3> gradients;
};

Strided transposed(Value matrix) {
  Strided seen(matrix);
  std::ranges::reverse(seen.sizes);
  std::ranges::reverse(seen.strides);
  return seen;
}

bool hasOneConsumer(compute::CallOp call) { return getConsumers(call.getResult(0)).size() == 1; }

bool findProjection(Value logits, Head &head) {
  const Sizes sizes = sizesOf(logits);
  if (auto cast = findProducer(logits, "aten._to_copy"); cast && hasOneConsumer(cast))
    logits = cast.getInputs()[0];
  compute::CallOp product = findProducer(logits, "aten.mm");
  product = product ? product : findProducer(logits, "aten.addmm");
  if (!product || !hasOneConsumer(product) || sizesOf(product.getResult(0)) != sizes ||
      product.getArguments().size() != product.getInputs().size() || product.getInputs().size() < 2)
    return false;
  head.weights = product.getInputs().back();
  head.input = product.getInputs().drop_back().back();
  head.bias = product.getInputs().size() == 3 ? product.getInputs()[0] : Value();
  return compute::typeOf(head.weights).isStatic() && (dtypeOf(logits).isF32() || dtypeOf(logits).isBF16()) &&
         (!head.bias || sizesOf(head.bias) == Sizes{sizes[1]});
}

bool findGradients(Value ofLogits, Head &head) {
  const compute::TensorType type = compute::typeOf(ofLogits);
  if (auto cast = findOnlyConsumer(ofLogits, "aten._to_copy");
      cast && findWholeResult(cast.getInputs()[0]) && findWholeResult(cast.getResult(0)))
    ofLogits = cast.getResult(0);
  const Sizes sizes = sizesOf(head.input);
  const Polynomial classes(type.getSizes()[1]);
  for (OpOperand *use : getConsumers(ofLogits)) {
    auto call = dyn_cast<compute::CallOp>(use->getOwner());
    if (!call || use->getOperandNumber() != 0 || !isPlain(call) || !findWholeResult(call.getResult(0)))
      return false;
    const Strided seen(use->get());
    const bool isWhole = findWholeResult(use->get()) && seen.sizes == Sizes{sizes[0], classes};
    const bool isTransposed =
        seen.offset == 0 && seen.sizes == Sizes{classes, sizes[0]} && seen.strides == Sizes{1, classes};
    const bool isProduct = call.getCallee() == "aten.mm";
    const std::array matches = {isProduct && isWhole && Strided(call.getInputs()[1]) == transposed(head.weights),
                                isProduct && isTransposed && Strided(call.getInputs()[1]) == Strided(head.input),
                                call.getCallee() == "aten.sum.dim_IntList" && isWhole && head.bias &&
                                    dimOf(argumentOf(call, 1), 2) == 0};
    const size_t which = llvm::find(matches, true) - matches.begin();
    if (which == matches.size() || head.gradients[which])
      return false;
    head.gradients[which] = call;
  }
  return true;
}

/// `loss` takes (log-probabilities, labels, class weights, reduction, ignored label).
std::optional<Head> findHead(compute::CallOp loss) {
  constexpr int64_t kSum = 2;
  Head head;
  auto softmax = findProducer(tensorOf(loss, 0), "aten._log_softmax");
  if (!softmax || loss.getInputs().size() != 2 || loss.getNumResults() != 2 || integerOf(argumentOf(loss, 3)) != kSum ||
      !integerOf(argumentOf(loss, 4)) || !dtypeOf(loss.getInputs()[1]).isInteger(64) ||
      !dtypeOf(loss.getResult(0)).isF32())
    return std::nullopt;
  const Value logs = softmax.getResult(0);
  if (sizesOf(logs).size() != 2 || sizesOf(logs) != sizesOf(loss.getInputs()[0]) ||
      dimOf(argumentOf(softmax, 1), 2) != 1 || !findProjection(softmax.getInputs()[0], head))
    return std::nullopt;
  if (loss.getResult(1).use_empty())
    return hasOneConsumer(softmax) ? std::optional(head) : std::nullopt;

  auto first = findOnlyConsumer(loss.getResult(1), "aten.nll_loss_backward");
  auto second = first ? findOnlyConsumer(first.getResult(0), "aten._log_softmax_backward_data") : nullptr;
  if (!second || getConsumers(logs).size() != 3 || findWholeResult(first.getInputs()[1]) != logs ||
      findWholeResult(second.getInputs()[1]) != logs || second.getInputs()[0] != first.getResult(0) ||
      !findGradients(second.getResult(0), head))
    return std::nullopt;
  head.seed = first.getInputs()[0];
  return head;
}

bool isOne(Value seed) {
  auto cast = findProducer(seed, "aten._to_copy");
  return cast ? isOne(cast.getInputs()[0]) : findProducer(seed, "aten.ones_like") != nullptr;
}

/// `fused` is the gradient for a seed of 1, and for a parameter in f32.
void replaceGradient(compute::CallOp old, Value fused, Value seed, Value ignoresAll) {
  if (auto cast = findOnlyConsumer(old.getResult(0), "aten._to_copy"); cast && findWholeResult(cast.getInputs()[0]) &&
                                                                       findWholeResult(cast.getResult(0)) &&
                                                                       dtypeOf(cast.getResult(0)) == dtypeOf(fused))
    old = cast;
  OpBuilder builder(old);
  const compute::TensorType type = compute::typeOf(old.getResult(0));
  if (!isOne(seed)) {
    // A mean over no labels has a seed of 1 / 0, which PyTorch never reads.
    seed = createCall(builder, old.getLoc(), "aten.masked_fill.Scalar", {seed, ignoresAll, builder.getF64FloatAttr(0)},
                      seed.getType())
               .getResult(0);
    fused = createCall(builder, old.getLoc(), "aten.mul.Tensor", {fused, seed}, fused.getType()).getResult(0);
  }
  fused = createView(builder, fused, type.withElementType(dtypeOf(fused)));
  old.getResult(0).replaceAllUsesWith(
      fused.getType() == type ? fused : createCast(builder, old.getLoc(), fused, type).getResult(0));
}

void fuse(compute::CallOp loss, const Head &head, int64_t maxRows, const Chunking &chunking) {
  OpBuilder builder(loss);
  const compute::TensorType weights = compute::typeOf(head.weights);
  const int64_t width = weights.getShape()[0];
  const int64_t classes = weights.getShape()[1];
  const auto columns = static_cast<int64_t>(llvm::alignTo(classes, chunking.columnMultiple));
  const int64_t chunkRows = chunking.rowsFor(maxRows, columns * weights.getElementBytes());
  const Type f32 = builder.getF32Type();
  const std::array<Type, 3> gradientTypes = {compute::typeOf(head.input).asRowMajor(),
                                             compute::TensorType::get(f32, {classes, width}),
                                             compute::TensorType::get(f32, {classes})};
  const Value labels = loss.getInputs()[1];
  SmallVector<Type> types = {loss.getResult(0).getType(),
                             compute::TensorType::get(weights.getElementType(), {chunkRows, columns}),
                             compute::typeOf(labels).withElementType(builder.getF64Type()).asRowMajor()};
  SmallVector<bool> wanted;
  for (auto [gradient, type] : llvm::zip_equal(head.gradients, gradientTypes)) {
    wanted.push_back(gradient != nullptr);
    if (gradient)
      types.push_back(type);
  }
  auto fused = createCall(
      builder, loss.getLoc(), "fsdpc.linear_cross_entropy",
      {head.input, head.weights, head.bias, labels, argumentOf(loss, 4), builder.getBoolArrayAttr(wanted)}, types);
  loss.getResult(0).replaceAllUsesWith(fused.getResult(0));
  const Type ofEach = compute::typeOf(labels).withElementType(builder.getI1Type()).asRowMajor();
  const Value isIgnored =
      createCall(builder, loss.getLoc(), "aten.eq.Scalar", {labels, argumentOf(loss, 4)}, ofEach).getResult(0);
  const Value ignoresAll =
      createCall(builder, loss.getLoc(), "aten.all", {isIgnored}, compute::TensorType::get(builder.getI1Type(), {}))
          .getResult(0);
  for (unsigned next = 3; const compute::CallOp gradient : head.gradients)
    if (gradient)
      replaceGradient(gradient, fused.getResult(next++), head.seed, ignoresAll);
}

struct FuseLossPass : impl::FuseLossBase<FuseLossPass> {
  using Base::Base;

  void runOnOperation() override {
    const compute::Bounds bounds(getOperation());
    Chunking chunking = targetsCuda(getOperation()) ? kCudaChunking : kCpuChunking;
    if (chunkBytes > 0)
      chunking.maxBytes = chunkBytes;
    for (auto function : getOperation().getOps<fsdp::FuncOp>()) {
      for (auto call : llvm::to_vector(function.getOps<compute::CallOp>())) {
        const std::optional<Head> head = call.getCallee() == "aten.nll_loss_forward" ? findHead(call) : std::nullopt;
        if (head)
          fuse(call, *head, bounds.getInterval(compute::typeOf(head->input).getSizes()[0])->high, chunking);
      }
      eraseDeadOps(function);
    }
  }
};

} // namespace
} // namespace fsdpc
