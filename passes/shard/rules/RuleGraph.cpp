#include "passes/shard/rules/RuleGraph.h"

#include "passes/Builders.h"
#include "passes/analysis/Aliases.h"
#include "passes/analysis/Calls.h"
#include "passes/analysis/Indexing.h"

using namespace mlir;

namespace fsdpc::rules {
namespace {

SmallVector<int64_t> broadcastStrides(Value tensor, size_t rank) {
  const Strided seen(tensor);
  SmallVector<int64_t> strides(rank - seen.strides.size());
  for (const Polynomial &stride : seen.strides)
    strides.push_back(stride.asConstant().value_or(0));
  return strides;
}

/// Whether each run of `repeats` elements of the result shows the next element of the storage.
bool advancesEvery(int64_t repeats, ArrayRef<int64_t> shape, ArrayRef<int64_t> strides) {
  int64_t inner = 1;
  for (auto [size, stride] : llvm::reverse(llvm::zip_equal(shape, strides))) {
    const bool isRepeated = inner * size <= repeats;
    if (size != 1 && (isRepeated ? stride != 0 : stride * repeats != inner))
      return false;
    inner *= size;
  }
  return true;
}

void uploadTogether(fsdp::RuleOp rule, Value numbers) {
  auto builder = OpBuilder::atBlockBegin(rule.getBody());
  const Value narrow =
      createCast(builder, rule.getLoc(), numbers, compute::typeOf(numbers).withElementType(builder.getF32Type()))
          .getResult(0);
  for (auto [index, upload] : llvm::enumerate(llvm::to_vector(rule.getOps<fsdp::UploadOp>()))) {
    const auto offset = builder.getAttr<compute::SizeAttr>(builder.getAffineConstantExpr(static_cast<int64_t>(index)));
    upload.replaceAllUsesWith(compute::ViewOp::create(builder, upload.getLoc(), upload.getType(),
                                                      dtypeOf(upload).isF32() ? narrow : numbers, offset)
                                  .getResult());
  }
}

/// A skipped step's gradient counts as zeros, on which no operator fails.
void scaleGradient(Value gradient, Block &body) {
  OpBuilder builder(gradient.getContext());
  builder.setInsertionPointAfterValue(gradient);
  const Location loc = gradient.getLoc();
  const Value scale = body.getArgument(dtypeOf(gradient).isF32() ? RuleGraph::kScaleF32 : RuleGraph::kScaleF64);
  auto scaled = createCall(builder, loc, "aten.mul.Tensor", {gradient, scale}, gradient.getType());
  auto masked = createCall(builder, loc, "aten.masked_fill.Scalar",
                           {scaled.getResult(0), body.getArgument(RuleGraph::kSkip), builder.getI64IntegerAttr(0)},
                           gradient.getType());
  gradient.replaceAllUsesExcept(masked.getResult(0), scaled);
}

/// A tensor of one value becomes a copy of a broadcast number, which can be computed in parts.
void broadcastFill(compute::CallOp call) {
  if (!compute::hasProperty(call, compute::Fills) || call.getNumResults() != 1 || call.getArguments().empty())
    return;
  Value result = call.getResult(0);
  const compute::TensorType type = compute::typeOf(result);
  OpBuilder builder(call);
  SmallVector<Attribute> arguments(call.getArguments().getValue());
  arguments[0] = builder.getArrayAttr({});
  auto number = cast<compute::CallOp>(builder.clone(*call));
  number.setArgumentsAttr(builder.getArrayAttr(arguments));
  number.getResult(0).setType(compute::TensorType::get(type.getElementType(), {}));
  const Value spread = createBroadcast(builder, number.getResult(0), type.getShape());
  result.replaceAllUsesWith(compute::CallOp::create(builder, call.getLoc(), "aten.clone", spread, type).getResult(0));
}

} // namespace

Access accessOf(Value operand, ArrayRef<int64_t> resultShape, int64_t blockElements) {
  const Strided seen(operand);
  if (seen.sizes.size() > resultShape.size())
    return Access::Other;
  const SmallVector<int64_t> strides = broadcastStrides(operand, resultShape.size());
  const auto shows = [&](int64_t repeats) {
    return seen.base == getStorage(operand) && seen.offset == 0 && advancesEvery(repeats, resultShape, strides) &&
           compute::typeOf(seen.base).getNumElements() * repeats == llvm::product_of(resultShape);
  };
  if (shows(1))
    return Access::Same;
  if (shows(blockElements))
    return Access::PerBlock;
  return llvm::count(strides, 0) == std::ssize(strides) ? Access::Scalar : Access::Other;
}

Value createBroadcast(OpBuilder &builder, Value tensor, ArrayRef<int64_t> shape) {
  MLIRContext *context = builder.getContext();
  return createView(builder, tensor,
                    compute::TensorType::get(context, dtypeOf(tensor), getAffineConstantExprs(shape, context),
                                             getAffineConstantExprs(broadcastStrides(tensor, shape.size()), context)));
}

RuleGraph::RuleGraph(fsdp::RuleOp original) : rule(original.clone()) {
  OpBuilder builder(original.getContext());
  const Location loc = original.getLoc();
  const auto uploads = static_cast<int64_t>(llvm::range_size(rule->getOps<fsdp::UploadOp>()));
  body().addArgument(compute::TensorType::get(builder.getF64Type(), {uploads}), loc);
  for (const Type dtype : std::array<Type, 3>{builder.getF32Type(), builder.getF64Type(), builder.getI1Type()})
    body().addArgument(compute::TensorType::get(dtype, {}), loc);
  uploadTogether(*rule, body().getArgument(kNumbers));

  const auto getOnce = [&](auto op, Type type) {
    Value &known = gets[op.getPlace()];
    builder.setInsertionPointToStart(&body());
    if (!known)
      known = fsdp::GetOp::create(builder, op.getLoc(), type, op.getSlot(), op.getKeyAttr(), op.getMember(), nullptr);
    return known;
  };
  for (Operation *op : llvm::map_to_vector(body(), [](Operation &each) { return &each; })) {
    auto set = dyn_cast<fsdp::SetOp>(op);
    if (auto get = dyn_cast<fsdp::GetOp>(op); get && isa<compute::TensorType>(get.getType())) {
      get.replaceAllUsesWith(getOnce(get, get.getType()));
    } else if (auto call = dyn_cast<compute::CallOp>(op)) {
      broadcastFill(call);
    } else if (set && isa<compute::TensorType>(set.getValue().getType())) {
      const Value old = getOnce(set, set.getValue().getType());
      builder.setInsertionPoint(set);
      set.getValueMutable().set(createCall(builder, set.getValue().getLoc(), "aten.where.self",
                                           {body().getArgument(kSkip), old, set.getValue()}, old.getType())
                                    .getResult(0));
    } else if (isa<fsdp::SetOp, fsdp::OnlyIfOp, fsdp::RequireOp>(op)) {
      op->erase();
    }
  }
  for (const auto &[place, value] : gets)
    if (place.slot == fsdp::Slot::Gradient)
      scaleGradient(value, body());
  eraseDeadOps(*rule);
  gets.clear();
  for (auto get : rule->getOps<fsdp::GetOp>())
    gets[get.getPlace()] = get;
}

Placement RuleGraph::placementOf(Value tensor) const { return placements.lookup(getStorage(tensor).getDefiningOp()); }

} // namespace fsdpc::rules
