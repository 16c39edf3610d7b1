#include "passes/Builders.h"
#include "passes/Passes.h"
#include "passes/analysis/Aliases.h"
#include "passes/analysis/Calls.h"
#include "passes/analysis/Indexing.h"

using namespace mlir;

namespace fsdpc {

#define GEN_PASS_DEF_SELECTTARGET
#include "passes/Passes.h.inc"

namespace {

constexpr int64_t kOldestCudaArch = 80;
/// Marks, while the pass runs, the casts that it has put after widened results.
constexpr StringLiteral kRounds = "rounds";

bool isNarrow(Value tensor) {
  const Type type = compute::typeOf(tensor).getElementType();
  return type.isBF16() || type.isF16();
}

/// Gives [batch, heads, tokens, width] the layout in which a token's heads are adjacent. The kernels lay their results
/// out as their operands are, and ours are planned in this layout. The copy joins the kernel that makes the operand.
void makeTokenMajor(OpOperand &operand) {
  Value heads = operand.get();
  const Strided seen(heads);
  if (seen.strides[3] == 1 && (seen.sizes[1] == 1 || seen.sizes[2] == 1 || seen.strides[1] == seen.sizes[3]))
    return;
  OpBuilder builder(operand.getOwner());
  const ArrayRef<AffineExpr> size = compute::typeOf(heads).getSizes();
  const auto type = builder.getType<compute::TensorType>(
      dtypeOf(heads), size,
      ArrayRef<AffineExpr>{size[2] * size[1] * size[3], size[3], size[1] * size[3], builder.getAffineConstantExpr(1)});
  if (auto cast = heads.getDefiningOp<compute::CallOp>(); cast && cast.getCallee() == "aten._to_copy" && isPlain(cast))
    heads = cast.getInputs()[0];
  operand.set(createCast(builder, operand.getOwner()->getLoc(), heads, type).getResult(0));
}

LogicalResult lowerAttention(compute::CallOp attention) {
  const auto hasHeads = [](Value input) { return compute::typeOf(input).getSizes().size() == 4; };
  if (attention.getArguments().size() != 7 || attention.getInputs().size() < 3 || attention.getNumResults() != 3 ||
      !llvm::all_of(attention.getInputs(), hasHeads))
    return attention.emitOpError("does not have the operands and results of attention");
  attention.setCallee("fsdpc.cuda_attention");
  const auto given =
      llvm::map_to_vector<3>(attention.getInputs().take_front(3), [](Value each) { return Strided(each); });
  for (auto [number, heads] : llvm::enumerate(given)) {
    const size_t first = llvm::find(given, heads) - given.begin();
    if (first < number)
      attention->setOperand(number, attention.getInputs()[first]);
    else
      makeTokenMajor(attention->getOpOperand(number));
  }
  if (auto dropout = dyn_cast<FloatAttr>(attention.getArguments()[4]); dropout && dropout.getValue().isZero())
    attention.removeRandomKeyAttr();
  Value state = attention.getResult(2);
  state.setType(compute::TensorType::get(compute::typeOf(state).getElementType(), {2}));
  for (Operation *user : state.getUsers()) {
    auto backward = dyn_cast<compute::CallOp>(user);
    if (!backward || backward.getCallee() != "fsdpc.attention_backward")
      return user->emitOpError("reads the random state of attention");
    if (backward.getInputs().size() < 7 || !llvm::all_of(backward.getInputs().take_front(4), hasHeads))
      return backward.emitOpError("does not have the operands of attention's backward");
    backward.setCallee("fsdpc.cuda_attention_backward");
    // Hooks on saved tensors may hand backward other operands than forward had.
    for (auto [number, heads] : llvm::enumerate(given)) {
      if (Strided(backward.getInputs()[1 + number]) == heads)
        backward->setOperand(1 + number, attention.getInputs()[number]);
      else
        makeTokenMajor(backward->getOpOperand(1 + number));
    }
    backward.setRandomKeyAttr(attention.getRandomKeyAttr());
  }
  return success();
}

void convertOperand(OpOperand &operand, Type dtype) {
  const compute::TensorType wanted = compute::typeOf(operand.get()).withElementType(dtype).asRowMajor();
  if (operand.get().getType() == wanted)
    return;
  // Statistics that forward now keeps in f32 come to backward unrounded.
  auto producer = operand.get().getDefiningOp<compute::CallOp>();
  OpBuilder builder(operand.getOwner());
  operand.set(producer && producer->hasAttr(kRounds) && producer.getInputs()[0].getType() == wanted
                  ? producer.getInputs()[0]
                  : createCast(builder, operand.getOwner()->getLoc(), operand.get(), wanted).getResult(0));
}

/// Has the call yield f32, and rounds that for its users.
void widenResult(Value result) {
  const compute::TensorType narrow = compute::typeOf(result);
  OpBuilder builder(result.getContext());
  builder.setInsertionPointAfterValue(result);
  result.setType(narrow.withElementType(builder.getF32Type()).asRowMajor());
  auto cast = createCast(builder, result.getLoc(), result, narrow);
  cast->setAttr(kRounds, builder.getUnitAttr());
  result.replaceAllUsesExcept(cast.getResult(0), cast);
}

void lowerNorm(compute::CallOp norm) {
  const StringRef callee = norm.getCallee();
  const bool isBatchNorm = callee.contains("batch_norm");
  const bool isGroupNorm = callee.contains("group_norm");
  const bool isBackward = callee.contains("backward");
  const size_t inputs = norm.getInputs().size();
  const auto isStatistic = [&](size_t input) {
    return isBackward && (isBatchNorm ? input + 2 >= inputs : input == 2 || input == 3);
  };
  bool hasNarrow = false;
  bool hasFloat = false;
  for (auto [number, input] : llvm::enumerate(norm.getInputs())) {
    hasNarrow |= isNarrow(input);
    hasFloat |= !isStatistic(number) && compute::typeOf(input).getElementType().isF32();
  }
  const bool widensAll = hasNarrow && hasFloat && !isBatchNorm;

  const Type f32 = Float32Type::get(norm.getContext());
  for (auto [number, operand] : llvm::enumerate(norm.getInputsMutable())) {
    if (isNarrow(operand.get()) && (widensAll || (isStatistic(number) && !isGroupNorm)))
      convertOperand(operand, f32);
    else if (isGroupNorm)
      convertOperand(operand, compute::typeOf(operand.get()).getElementType());
  }
  for (const OpResult result : norm.getResults())
    if (isNarrow(result) &&
        (widensAll || (!isBackward && !isGroupNorm && result.getResultNumber() + 2 >= norm.getNumResults())))
      widenResult(result);
}

bool isNorm(StringRef callee) {
  return llvm::any_of(ArrayRef<StringRef>{"aten.native_layer_norm", "aten.native_group_norm", "aten.native_batch_norm",
                                          "aten._native_batch_norm_legit"},
                      [&](StringRef prefix) { return callee.starts_with(prefix); });
}

LogicalResult lowerForCuda(fsdp::FuncOp function) {
  for (auto call : llvm::to_vector(function.getOps<compute::CallOp>())) {
    if (call.getCallee() == "fsdpc.attention" && failed(lowerAttention(call)))
      return failure();
    if (isNorm(call.getCallee()))
      lowerNorm(call);
  }
  function.walk([](compute::CallOp call) { call->removeAttr(kRounds); });
  eraseDeadOps(function);
  return success();
}

struct SelectTargetPass : impl::SelectTargetBase<SelectTargetPass> {
  using Base::Base;

  LogicalResult select() {
    ModuleOp module = getOperation();
    Builder builder(module);
    const Location nowhere = builder.getUnknownLoc();
    if (target != "cpu" && target != "cuda")
      return emitError(nowhere) << "the target must be cpu or cuda, not '" << target.getValue() << "'";
    if (auto chosen = module->getAttrOfType<StringAttr>(kTargetAttribute))
      return chosen == target.getValue() ? success() : emitError(nowhere) << "the program is already for " << chosen;
    int64_t arch = kOldestCudaArch;
    if (StringRef name = cudaArch; !name.empty() && (target != "cuda" || !name.consume_front("sm_") ||
                                                     name.getAsInteger(10, arch) || arch < kOldestCudaArch))
      return emitError(nowhere) << "the architecture must be sm_" << kOldestCudaArch
                                << " or newer, and the target cuda; not '" << cudaArch.getValue() << "' and "
                                << target.getValue();
    module->setAttr(kTargetAttribute, builder.getStringAttr(target));
    if (target == "cpu")
      return success();
    module->setAttr(kCudaArchAttribute, builder.getI64IntegerAttr(arch));
    return success(
        llvm::all_of(module.getOps<fsdp::FuncOp>(), [](fsdp::FuncOp each) { return succeeded(lowerForCuda(each)); }));
  }

  void runOnOperation() override {
    if (failed(select()))
      signalPassFailure();
  }
};

} // namespace
} // namespace fsdpc
