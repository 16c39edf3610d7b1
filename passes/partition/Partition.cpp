#include "passes/Passes.h"
#include "passes/partition/SplitCalls.h"

using namespace mlir;

namespace fsdpc {

#define GEN_PASS_DEF_PARTITION
#include "passes/Passes.h.inc"

namespace partition {
namespace {

std::optional<Polynomial> polynomialIn(Attribute attribute) {
  if (auto size = dyn_cast_if_present<compute::SizeAttr>(attribute))
    return Polynomial(size.getExpr());
  return integerOf(attribute);
}

class Partitioner {
public:
  Partitioner(fsdp::FuncOp function, Parts &parts, const SymbolTable &symbols)
      : loops(function, parts.bounds()), resharder(function, parts, symbols), build(resharder.emitter()),
        keyPassing(resharder) {}

  LogicalResult run() {
    return resharder.rewrite([&](Operation *op) {
      auto fields = op->getAttrOfType<DictionaryAttr>(kSplitAttribute);
      if (auto call = dyn_cast<compute::CallOp>(op); call && fields)
        return split(call, fields);
      if (auto gradient = dyn_cast<fsdp::GradientOp>(op))
        resharder.copyGradient(gradient);
      else if (auto tally = dyn_cast<fsdp::TallyOp>(op))
        // The step's totals are summed over all ranks.
        fsdp::TallyOp::create(build, tally.getName(), resharder.partial(tally.getSum()),
                              resharder.partial(tally.getCount()));
      else
        resharder.copy(op);
      return success();
    });
  }

private:
  std::optional<Choice> readChoice(compute::CallOp call, DictionaryAttr fields) {
    const auto name = fields.getAs<StringAttr>("loop");
    if (!name || fields.get("over") != build.getStringAttr(resharder.parts().axis()))
      return std::nullopt;
    if (name == kTerms) {
      const std::optional<Loop> terms =
          findTerms(call, [&](Value input) { return resharder.shardingOf(input).kind == Sharding::Kind::Partial; });
      return terms ? std::optional(Choice{*terms, {}}) : std::nullopt;
    }
    const Loop *loop = loops.find(call, name);
    const std::optional<Polynomial> extent = polynomialIn(fields.get("extent"));
    const std::optional<Polynomial> inner = polynomialIn(fields.get("inner"));
    if (loop == nullptr || !extent || !inner || !loop->size.dividedBy(*extent * *inner))
      return std::nullopt;
    return Choice{*loop, Cut{*extent, *inner, fields.contains("folded")}.canonical(resharder.parts().ranks())};
  }

  LogicalResult split(compute::CallOp call, DictionaryAttr fields) {
    call->removeDiscardableAttr(kSplitAttribute);
    const std::optional<Choice> choice = readChoice(call, fields);
    if (!choice)
      return call.emitOpError("cannot be split over ") << resharder.parts().axis() << " as " << fields;
    if (choice->loop.name == kQueries)
      return keyPassing.split(cast<compute::AnyAttentionOp>(*call), *choice);
    if (choice->loop.name == kVocabulary)
      splitVocabulary(call, *choice, resharder);
    else
      splitLoop(call, *choice);
    return success();
  }

  Value operandFor(Value input, const Port &port, const Cut &cut) {
    switch (port.role) {
    case Port::Role::Along:
      return resharder.split(input, port.split(cut));
    case Port::Role::Summed:
      return resharder.partial(input);
    case Port::Role::Unread:
      return sizesOf(input).empty() ? build.reshape(resharder.any(input), {}) : resharder.any(input);
    default:
      return resharder.whole(input);
    }
  }

  void splitLoop(compute::CallOp call, const Choice &choice) {
    SmallVector<Value> inputs;
    for (auto [input, port] : llvm::zip(call.getInputs(), choice.loop.ports))
      inputs.push_back(operandFor(input, port, choice.cut));
    const ArrayRef<Port> ofResults = ArrayRef(choice.loop.ports).drop_front(inputs.size());
    SmallVector<Type> types;
    for (auto [result, port] : llvm::zip_equal(call.getResults(), ofResults))
      types.push_back(port.role == Port::Role::Along ? resharder.shrink(result, port.split(choice.cut)).first
                                                     : result.getType());

    compute::CallOp own = resharder.copy(call, inputs, types);
    drawApart(own, resharder.parts().index(), resharder.parts().ranks());
    if (choice.loop.shapeArgument)
      compute::setArgument(own, *choice.loop.shapeArgument, build.sizes(sizesOf(own.getResult(0))));
    if (baseNameOf(call) == "slice_backward" && ofResults[0].role == Port::Role::Along &&
        dimOf(argumentOf(call, 2), sizesOf(inputs[0]).size()) == ofResults[0].dim) {
      const Polynomial section = sizesOf(inputs[0])[ofResults[0].dim];
      const Polynomial first = Polynomial(integerOf(argumentOf(call, 3)).value_or(0))
                                   .dividedBy(sizesOf(call.getInputs()[0])[ofResults[0].dim])
                                   .value_or(0) *
                               section;
      compute::setArgument(own, 3, build.size(first));
      compute::setArgument(own, 4, build.size(first + section));
    }
    if (auto loss = dyn_cast<compute::LinearCrossEntropyOp>(*own)) {
      SmallVector<int64_t> chunk = compute::typeOf(loss.getChunk()).getShape();
      chunk[0] = std::min(chunk[0], resharder.parts().maximumOf(sizesOf(loss.getInput())[0]));
      loss.getChunk().setType(compute::TensorType::get(dtypeOf(loss.getChunk()), chunk));
    }
    for (const OpResult result : call.getResults())
      resharder.hold(result, own.getResult(result.getResultNumber()),
                     choice.shardingOf(call, result.getResultNumber()));
  }

  FunctionLoops loops;
  Resharder resharder;
  Emitter &build;
  KeyPassing keyPassing;
};

} // namespace
} // namespace partition

namespace {

struct PartitionPass : impl::PartitionBase<PartitionPass> {
  using Base::Base;

  void runOnOperation() override {
    ModuleOp module = getOperation();
    if (!fsdp::findDeclaration<fsdp::MeshOp>(module) || (axis != fsdp::kContextAxis && axis != fsdp::kTensorAxis)) {
      emitError(module.getLoc(),
                "partitioning needs a mesh, and the axis context or tensor; run --fsdp-declare-mesh first");
      signalPassFailure();
      return;
    }
    partition::Parts parts(module, axis);
    const SymbolTable symbols(module);
    for (auto function : llvm::to_vector(module.getOps<fsdp::FuncOp>()))
      if (parts.ranks() > 1 &&
          (function.getName() == "micro_batch" || !function.getOps<fsdp::ReadParameterOp>().empty()) &&
          failed(partition::Partitioner(function, parts, symbols).run()))
        signalPassFailure();
  }
};

} // namespace
} // namespace fsdpc
