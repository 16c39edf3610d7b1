#include "passes/shard/rules/Stages.h"

#include "mlir/IR/IRMapping.h"
#include "passes/analysis/Aliases.h"
#include "passes/analysis/Calls.h"

using namespace mlir;

namespace fsdpc::rules {
namespace {

using Kind = Port::Kind;

/// What a stage is to compute: ops of the graph, and tensors that leave through a port.
struct Goals {
  SmallVector<Operation *> ops;
  SmallVector<Port, 0> outputs;
};

class StageWriter {
public:
  StageWriter(const RuleGraph &graph, Stage &stage)
      : graph(graph), stage(stage), domain(stage.placement.domain), isPart(stage.placement.site == Site::Part),
        builder(stage.function.getContext()) {
    builder.createBlock(&stage.function.getRegion());
    const size_t batchDims = compute::Bounds(stage.function->getParentOfType<ModuleOp>()).countDims();
    firstBlock = builder.getAffineSymbolExpr(batchDims);
    blocks = builder.getAffineSymbolExpr(batchDims + 1);
  }

  void write(const Goals &goals) {
    DenseSet<Operation *> needed(goals.ops.begin(), goals.ops.end());
    for (const Port &output : goals.outputs)
      needed.insert(output.tensor.getDefiningOp());
    for (Operation &op : llvm::reverse(graph.body()))
      for (const Value operand : isPart &&needed.contains(&op) ? ValueRange(op.getOperands()) : ValueRange())
        if (graph.placementOf(operand).site == Site::Part)
          needed.insert(getStorage(operand).getDefiningOp());

    for (auto call : graph.body().getOps<compute::CallOp>())
      if (needed.contains(call))
        isPart ? writeOnPart(call) : writeOnWhole(call);
    SmallVector<std::pair<Value, Port>, 0> stores;
    for (Operation *op : goals.ops) {
      if (auto set = dyn_cast<fsdp::SetOp>(op); set && isPart)
        stores.emplace_back(operandOf(set.getValue(), shapeOf(set.getValue()), /*isStored=*/true),
                            Port{Kind::Stored, graph.oldValueOf(set), domain});
      else if (set)
        stores.emplace_back(wholeOf(set.getValue()), Port{Kind::Stored, graph.oldValueOf(set)});
    }
    for (const Port &output : goals.outputs)
      stores.emplace_back(isPart ? partOf(output.tensor) : wholeOf(output.tensor), output);
    for (const auto &[value, port] : stores)
      fsdp::StoreOp::create(builder, value.getLoc(), value, argumentFor(port));
  }

private:
  static SmallVector<int64_t> shapeOf(Value tensor) { return compute::typeOf(tensor).getShape(); }

  int64_t elementsPerBlock(ArrayRef<int64_t> shape) const { return llvm::product_of(shape) / domain.blocks(); }

  /// This rank's part of a tensor has a row for each block.
  compute::TensorType partType(Type dtype, ArrayRef<int64_t> shape, ArrayRef<int64_t> strides = {}) {
    SmallVector<AffineExpr> sizes = {blocks};
    if (domain.blockElements > 1)
      sizes.push_back(builder.getAffineConstantExpr(elementsPerBlock(shape)));
    return builder.getType<compute::TensorType>(dtype, sizes, getAffineConstantExprs(strides, builder.getContext()));
  }

  compute::TensorType flatPartType(Type dtype, ArrayRef<int64_t> shape) {
    return builder.getType<compute::TensorType>(dtype, blocks * elementsPerBlock(shape), ArrayRef<AffineExpr>());
  }

  Attribute firstElement(ArrayRef<int64_t> shape) {
    return builder.getAttr<compute::SizeAttr>(firstBlock * elementsPerBlock(shape));
  }

  Value argumentFor(const Port &port) {
    Block *body = stage.function.getBody();
    const auto *found = llvm::find(stage.ports, port);
    if (found != stage.ports.end())
      return body->getArgument(found - stage.ports.begin());
    stage.ports.push_back(port);
    return body->addArgument(port.domain ? partType(dtypeOf(port.tensor), shapeOf(port.tensor)) : port.tensor.getType(),
                             port.tensor.getLoc());
  }

  Kind kindOfWhole(Value storage) const {
    const Site source = graph.placementOf(storage).site;
    if (source == Site::Owner)
      return Kind::Broadcast;
    if (source == Site::Part)
      return stage.placement.site == Site::Owner ? Kind::GatheredWhole : Kind::Reduced;
    if (isa<BlockArgument>(storage))
      return Kind::Argument;
    return storage.getDefiningOp<fsdp::GetOp>() ? Kind::Stored : Kind::Kept;
  }

  Value wholeOf(Value tensor) {
    if (const Value known = wholes.lookupOrNull(tensor))
      return known;
    Operation *op = tensor.getDefiningOp();
    if (!isView(op) && !isa_and_present<fsdp::ReadBufferOp>(op))
      return argumentFor({kindOfWhole(tensor), tensor});
    writeOnWhole(op);
    return wholes.lookup(tensor);
  }

  void writeOnWhole(Operation *op) {
    for (const Value operand : op->getOperands())
      wholes.map(operand, wholeOf(operand));
    builder.clone(*op, wholes)->removeDiscardableAttr(compute::kPointwiseAttribute);
  }

  Value partOf(Value storage) {
    if (const Value known = parts.lookup(storage))
      return known;
    return argumentFor({storage.getDefiningOp<fsdp::GetOp>() ? Kind::Stored : Kind::ScatteredPart, storage, domain});
  }

  /// What this rank's part of a result of `shape` reads of an operand. Unless it `isStored`, it may be broadcast.
  Value operandOf(Value operand, ArrayRef<int64_t> shape, bool isStored) {
    const Site source = graph.placementOf(operand).site;
    const Access access = accessOf(operand, shape, source == Site::Part ? domain.blockElements : 1);
    const Type dtype = dtypeOf(operand);
    if (access == Access::PerBlock)
      return createView(builder, partOf(getStorage(operand)), partType(dtype, shape, {1, 0}));
    if (access == Access::Same && source != Site::Everywhere)
      return partOf(getStorage(operand));
    const Value whole = wholeOf(operand);
    // ATen promotes a tensor without dimensions differently, so a number keeps or lacks them.
    if (!isStored && (access == Access::Scalar || shapeOf(operand).empty()))
      return createView(builder, whole,
                        compute::TensorType::get(dtype, SmallVector<int64_t>(shapeOf(operand).empty() ? 0 : 1, 1)));
    auto expanded =
        createCall(builder, operand.getLoc(), kExpandPart,
                   {createBroadcast(builder, whole, shape), firstElement(shape)}, flatPartType(dtype, shape));
    return createView(builder, expanded.getResult(0), partType(dtype, shape));
  }

  void writeOnPart(compute::CallOp call) {
    const Value result = call.getResult(0);
    const bool isPartial = call.getCallee() == kReducePart;
    const bool reduces = llvm::product_of(shapeOf(result)) < llvm::product_of(shapeOf(call.getInputs()[0]));
    const SmallVector<int64_t> shape = shapeOf(isPartial || reduces ? call.getInputs()[0] : result);
    SmallVector<Attribute> arguments(call.getArguments().getValue());
    auto inputs =
        llvm::map_to_vector(call.getInputs(), [&](Value input) { return operandOf(input, shape, /*isStored=*/false); });
    if (isPartial) {
      inputs[0] = createView(builder, inputs[0], flatPartType(dtypeOf(inputs[0]), shape));
      arguments[1] = firstElement(shape);
    } else if (reduces) {
      arguments.resize(std::max<size_t>(arguments.size(), 3));
      arguments[1] = builder.getI64ArrayAttr({1});
      arguments[2] = builder.getBoolAttr(true);
    }
    const Type type = isPartial ? result.getType() : partType(dtypeOf(result), shapeOf(result));
    parts[result] =
        compute::CallOp::create(builder, call.getLoc(), type, call.getCallee(), builder.getArrayAttr(arguments), inputs)
            .getResult(0);
  }

  const RuleGraph &graph;
  Stage &stage;
  Domain domain;
  bool isPart;
  OpBuilder builder;
  AffineExpr firstBlock;
  AffineExpr blocks;
  IRMapping wholes;
  DenseMap<Value, Value> parts;
};

/// In the order in which the stages run.
using StageKey = std::tuple<int, Site, Domain>;

std::map<StageKey, Goals> findGoals(const RuleGraph &graph) {
  std::map<StageKey, Goals> goals;
  for (Operation &op : graph.body()) {
    if (!isa<compute::CallOp, fsdp::SetOp>(op))
      continue;
    const Placement own = graph.placements.at(&op);
    if (own.site != Site::Part || isa<fsdp::SetOp>(op))
      goals[{own.phase, own.site, own.domain}].ops.push_back(&op);
    for (const Value operand : op.getOperands()) {
      const Value storage = getStorage(operand);
      Placement source = graph.placementOf(storage);
      Port output{Kind::ScatteredWhole, storage};
      if (source.site == Site::Everywhere) {
        output.kind = Kind::Kept;
        if (!storage.getDefiningOp<compute::CallOp>() || (own.site == source.site && own.phase == source.phase))
          continue;
      } else if (source.site == own.site) {
        continue;
      } else if (source.site == Site::Part && own.site == Site::Owner) {
        output = {Kind::GatheredPart, storage, source.domain};
        source.phase = own.phase - 1;
      } else if (source.site == Site::Part) {
        output.kind = Kind::Partial;
      }
      if (auto &outputs = goals[{source.phase, source.site, source.domain}].outputs;
          !llvm::is_contained(outputs, output))
        outputs.push_back(output);
    }
  }
  return goals;
}

} // namespace

std::vector<Stage> writeStages(const RuleGraph &graph, StringRef name, fsdp::FuncOp next,
                               function_ref<int64_t(const Domain &)> maxBlocks) {
  constexpr std::array kSiteNames = {".everywhere", ".part", ".owner"};
  OpBuilder builder(next);
  std::vector<Stage> stages;
  for (const auto &[key, goals] : findGoals(graph)) {
    const auto &[phase, site, domain] = key;
    auto function = fsdp::FuncOp::create(builder, graph.rule.get().getLoc(),
                                         (name + kSiteNames.at(static_cast<size_t>(site)) + Twine(stages.size())).str(),
                                         next.getPrecision(), false, nullptr);
    if (site == Site::Part)
      function.setMaxPart(maxBlocks(domain));
    StageWriter(graph, stages.emplace_back(Stage{{site, domain, phase}, function, {}})).write(goals);
  }
  return stages;
}

} // namespace fsdpc::rules
