#include "passes/Builders.h"
#include "passes/Passes.h"
#include "passes/analysis/Aliases.h"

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

/// `attention` is a forward call: (query, key, value, mask, dropout, causal, scale).
bool fitsFlash(compute::CallOp attention) {
  // Above it, backward does not run on every GPU.
  constexpr int64_t kWidest = 192;
  const OperandRange inputs = attention.getInputs();
  const auto sizeOf = [&](unsigned input, unsigned dim) { return compute::typeOf(inputs[input]).getSizes()[dim]; };
  auto width = dyn_cast<AffineConstantExpr>(sizeOf(0, 3));
  // Flash attention aligns a causal mask with the last key, and PyTorch with the first.
  const bool isCausal = attention.getArguments()[5] == BoolAttr::get(attention.getContext(), true);
  return inputs.size() == 3 && isNarrow(inputs[0]) && width && width.getValue() <= kWidest && sizeOf(2, 3) == width &&
         (!isCausal || sizeOf(0, 2) == sizeOf(1, 2));
}

LogicalResult lowerAttention(compute::CallOp attention) {
  const auto hasHeads = [](Value input) { return compute::typeOf(input).getSizes().size() == 4; };
  if (attention.getArguments().size() != 7 || attention.getInputs().size() < 3 || attention.getNumResults() != 3 ||
      !llvm::all_of(attention.getInputs(), hasHeads))
    return attention.emitOpError("does not have the operands and results of attention");
  const std::string callee = fitsFlash(attention) ? "fsdpc.flash_attention" : "fsdpc.efficient_attention";
  attention.setCallee(callee);
  if (auto dropout = dyn_cast<FloatAttr>(attention.getArguments()[4]); dropout && dropout.getValue().isZero())
    attention.removeRandomKeyAttr();
  Value state = attention.getResult(2);
  state.setType(compute::TensorType::get(compute::typeOf(state).getElementType(), {2}));
  for (Operation *user : state.getUsers()) {
    auto backward = dyn_cast<compute::CallOp>(user);
    if (!backward || backward.getCallee() != "fsdpc.attention_backward")
      return user->emitOpError("reads the random state of attention");
    backward.setCallee(callee + "_backward");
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
