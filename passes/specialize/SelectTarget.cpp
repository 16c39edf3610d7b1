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
  if (auto cast = heads.getDefiningOp<compute::CastOp>(); cast && isPlain(cast))
    heads = cast.getInput();
  operand.set(createCast(builder, operand.getOwner()->getLoc(), heads, type).getResult(0));
}

LogicalResult lowerAttention(compute::AttentionOp attention) {
  attention.selectCudaKernel();
  const std::array<OpOperand *, 3> operands = attention.getQueryKeyAndValue();
  const auto given = llvm::map_to_vector<3>(operands, [](OpOperand *each) { return Strided(each->get()); });
  for (auto [number, heads] : llvm::enumerate(given)) {
    const size_t first = llvm::find(given, heads) - given.begin();
    if (first < number)
      operands[number]->set(operands[first]->get());
    else
      makeTokenMajor(*operands[number]);
  }
  if (!attention.hasDropout())
    attention.removeRandomKeyAttr();
  Value state = attention.getState();
  state.setType(compute::TensorType::get(compute::typeOf(state).getElementType(), {2}));
  for (Operation *user : state.getUsers()) {
    auto backward = dyn_cast<compute::AttentionBackwardOp>(user);
    if (!backward)
      return user->emitOpError("reads the random state of attention");
    backward.selectCudaKernel();
    // Hooks on saved tensors may hand backward other operands than forward had.
    for (auto [saved, heads, operand] : llvm::zip_equal(backward.getQueryKeyAndValue(), given, operands)) {
      if (Strided(saved->get()) == heads)
        saved->set(operand->get());
      else
        makeTokenMajor(*saved);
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
  auto producer = operand.get().getDefiningOp<compute::CastOp>();
  OpBuilder builder(operand.getOwner());
  operand.set(producer && producer->hasAttr(kRounds) && producer.getInput().getType() == wanted
                  ? producer.getInput()
                  : createCast(builder, operand.getOwner()->getLoc(), operand.get(), wanted).getResult(0));
}

/// Makes `result` f32, and rounds it for its users.
void widenResult(Value result) {
  const compute::TensorType narrow = compute::typeOf(result);
  OpBuilder builder(result.getContext());
  builder.setInsertionPointAfterValue(result);
  result.setType(narrow.withElementType(builder.getF32Type()).asRowMajor());
  auto cast = createCast(builder, result.getLoc(), result, narrow);
  cast->setAttr(kRounds, builder.getUnitAttr());
  result.replaceAllUsesExcept(cast.getResult(0), cast);
}

void lowerNorm(compute::NormOp norm) {
  bool hasNarrow = false;
  bool hasFloat = false;
  for (OpOperand &operand : norm.getInputsMutable()) {
    hasNarrow |= isNarrow(operand.get());
    hasFloat |= !norm.isStatistic(operand) && dtypeOf(operand.get()).isF32();
  }
  const bool widensAll = hasNarrow && hasFloat && !norm.isBatchNorm();

  const Type f32 = Float32Type::get(norm.getContext());
  for (OpOperand &operand : norm.getInputsMutable()) {
    if (isNarrow(operand.get()) && (widensAll || (norm.isStatistic(operand) && !norm.isGroupNorm())))
      convertOperand(operand, f32);
    else if (norm.isGroupNorm())
      convertOperand(operand, dtypeOf(operand.get()));
  }
  for (const OpResult result : norm.getResults())
    if (isNarrow(result) && (widensAll || (norm.isStatistic(result) && !norm.isGroupNorm())))
      widenResult(result);
}

LogicalResult lowerForCuda(fsdp::FuncOp function) {
  for (auto call : llvm::to_vector(function.getOps<compute::CallOp>())) {
    if (auto attention = dyn_cast<compute::AttentionOp>(*call); attention && failed(lowerAttention(attention)))
      return failure();
    if (auto norm = dyn_cast<compute::NormOp>(*call))
      lowerNorm(norm);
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
