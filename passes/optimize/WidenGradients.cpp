#include "passes/Builders.h"
#include "passes/Passes.h"
#include "passes/analysis/Aliases.h"
#include "passes/analysis/Calls.h"
#include "passes/analysis/Indexing.h"

using namespace mlir;

namespace fsdpc {

#define GEN_PASS_DEF_WIDENGRADIENTS
#include "passes/Passes.h.inc"

namespace {

/// The call that adds `gradient` up in bf16, from two terms or from an embedding's rows, for nothing else; or null.
compute::CallOp findNarrowSum(Value gradient) {
  compute::CallOp sum = findProducer(gradient, "aten.add.Tensor");
  const auto isTerm = [&](Value term) { return dtypeOf(term).isBF16() && sizesOf(term) == sizesOf(sum.getResult(0)); };
  if (!sum || sum.getArguments().size() != 2 || sum.getInputs().size() != 2 || !llvm::all_of(sum.getInputs(), isTerm))
    sum = findProducer(gradient, "aten.embedding_dense_backward");
  return sum && !sum.getInputs().empty() && dtypeOf(gradient).isBF16() && getConsumers(sum.getResult(0)).size() == 1
             ? sum
             : nullptr;
}

compute::TensorType inF32(Value tensor) {
  return compute::typeOf(tensor).withElementType(Float32Type::get(tensor.getContext())).asRowMajor();
}

/// `narrow` in f32, made as soon as it can be.
Value widened(Value narrow) {
  OpBuilder builder(narrow.getContext());
  compute::CallOp sum = findNarrowSum(narrow);
  if (!sum) {
    const OpResult whole = findWholeResult(narrow);
    builder.setInsertionPointAfterValue(whole ? Value(whole) : narrow);
    const Value source = whole ? createView(builder, whole, narrow.getType()) : narrow;
    return createCast(builder, source.getLoc(), source, inF32(narrow)).getResult(0);
  }
  builder.setInsertionPoint(sum);
  SmallVector<Value> inputs = sum.getInputs();
  if (sum.getCallee() == "aten.add.Tensor")
    llvm::transform(inputs, inputs.begin(), widened);
  else
    inputs[0] = createCast(builder, sum.getLoc(), inputs[0], inF32(inputs[0])).getResult(0);
  Operation *wide = builder.clone(*sum);
  wide->setOperands(inputs);
  wide->getResult(0).setType(inF32(sum.getResult(0)));
  return createView(builder, wide->getResult(0), inF32(narrow));
}

struct WidenGradientsPass : impl::WidenGradientsBase<WidenGradientsPass> {
  void runOnOperation() override {
    for (auto function : getOperation().getOps<fsdp::FuncOp>()) {
      if (function.getPrecision() != fsdp::Precision::Bf16Params)
        continue;
      for (auto gradient : function.getOps<fsdp::GradientOp>())
        if (auto cast = findProducer(gradient.getValue(), "aten._to_copy");
            cast && cast.getInputs().size() == 1 && findNarrowSum(cast.getInputs()[0]) &&
            cast.getResult(0).getType() == inF32(cast.getInputs()[0]))
          cast.getResult(0).replaceAllUsesWith(widened(cast.getInputs()[0]));
      eraseDeadOps(function);
    }
  }
};

} // namespace
} // namespace fsdpc
