#include "passes/partition/Loops.h"

#include "passes/analysis/Calls.h"
#include "passes/kernels/Elementwise.h"

#include "llvm/ADT/StringSwitch.h"

using namespace mlir;

namespace fsdpc::partition {
namespace {

using Role = Port::Role;

/// An operator that treats one dimension as a whole, and the others alike in all its tensors of that rank.
struct AlongOneDim {
  size_t argument = 0;
  int64_t byDefault = 0;
};

std::optional<AlongOneDim> findDimArgument(compute::CallOp call) {
  return llvm::StringSwitch<std::optional<AlongOneDim>>(baseNameOf(call))
      .Cases({"_softmax", "_log_softmax", "_safe_softmax", "cumsum", "cumprod", "cat", "gather"}, AlongOneDim{1})
      .Cases({"scatter", "scatter_add", "index_select", "index_add", "index_copy"}, AlongOneDim{1})
      .Cases({"_softmax_backward_data", "_log_softmax_backward_data", "slice_backward"}, AlongOneDim{2})
      .Case("topk", AlongOneDim{2, -1})
      .Cases({"sort", "argsort"}, AlongOneDim{call.getCallee().ends_with(".stable") ? 2U : 1U, -1})
      .Default(std::nullopt);
}

class LoopFinder {
public:
  explicit LoopFinder(compute::CallOp call)
      : call(call), name(baseNameOf(call)), inputs(call.getInputs().size()),
        shapes(llvm::map_to_vector(tensorsAtPorts(call), sizesOf)) {}

  SmallVector<Loop, 4> run() {
    if (auto matmul = dyn_cast<compute::MatmulOp>(*call))
      addMatmul(matmul);
    else if (auto attention = dyn_cast<compute::AnyAttentionOp>(*call))
      addAttention(attention);
    else if (auto loss = dyn_cast<compute::LinearCrossEntropyOp>(*call))
      addFusedLoss(loss);
    else if (isa<compute::NllLossOp, compute::NllLossBackwardOp>(*call))
      addLikelihood();
    else if (isa<compute::LayerNormOp, compute::LayerNormBackwardOp>(*call))
      addLayerNorm();
    else if (auto shuffle = dyn_cast<compute::ShuffleCallOp>(*call))
      addAllBut(shuffle.getMovedDims());
    else if (const std::optional<AlongOneDim> along = findDimArgument(call))
      addAlong(*along);
    else if (llvm::is_contained({"sum", "mean", "amax", "amin", "logsumexp"}, name))
      addReduction();
    else if (name == "stack" || name == "select_backward")
      addStacking();
    else if (name == "constant_pad_nd")
      addPadding();
    else if (isUnread(call, 0) || isElementwise(call) || compute::hasProperty(call, compute::Pointwise))
      addPointwise();
    else
      addLookup();
    return std::move(loops);
  }

private:
  const Sizes &result() const { return shapes[inputs]; }
  size_t portOf(OpOperand *operand) const { return operand->getOperandNumber(); }

  /// A loop that meets no tensor so far.
  Loop &add(const Twine &label, const Polynomial &size) {
    return loops.emplace_back(Loop{label.str(), size, SmallVector<Port, 4>(shapes.size())});
  }

  /// The loop along a dimension of a tensor of this rank, to which the others are broadcast.
  Loop &addBroadcast(size_t dim, size_t rank, const Polynomial &size) {
    Loop &loop = add("dim" + Twine(dim), size);
    for (auto [port, shape] : llvm::zip_equal(loop.ports, shapes))
      if (dim + shape.size() >= rank && shape.size() <= rank && shape[dim + shape.size() - rank] == size)
        port = Port::along(dim + shape.size() - rank);
    return loop;
  }

  void addPointwise() {
    const size_t rank = result().size();
    for (auto [number, shape] : llvm::enumerate(shapes))
      for (auto [own, size] : llvm::zip(llvm::reverse(shape), llvm::reverse(result())))
        if (!isUnread(call, number) && (shape.size() > rank || (own != size && own != 1)))
          return;
    for (auto [dim, size] : llvm::enumerate(result())) {
      Loop &loop = addBroadcast(dim, rank, size);
      if (name.starts_with("new_")) {
        loop.ports[0] = {Role::Unread};
        loop.shapeArgument = 1;
      }
    }
  }

  void addAllBut(ArrayRef<size_t> excluded) {
    const size_t rank = result().size();
    for (auto [dim, size] : llvm::enumerate(result())) {
      if (llvm::is_contained(excluded, dim) ||
          llvm::any_of(shapes, [&](const Sizes &shape) { return shape.size() == rank && shape[dim] != size; }))
        continue;
      Loop &loop = add("dim" + Twine(dim), size);
      for (auto [port, shape] : llvm::zip_equal(loop.ports, shapes))
        if (shape.size() == rank)
          port = Port::along(dim);
    }
  }

  /// The result has one dimension more than the inputs.
  void addStacking() {
    const bool isStack = name == "stack";
    const Attribute given = argumentOf(call, isStack ? 1 : 2);
    const std::optional<size_t> added = given ? dimOf(given, result().size()) : 0;
    for (size_t dim = 0; added && dim < shapes[0].size(); ++dim) {
      Loop &loop = add("dim" + Twine(dim), shapes[0][dim]);
      llvm::fill(loop.ports, Port::along(dim));
      loop.ports.back() = Port::along(dim < *added ? dim : dim + 1);
      loop.shapeArgument = isStack ? std::nullopt : std::optional(1);
    }
  }

  void addPadding() {
    SmallVector<size_t> padded;
    for (auto [number, amount] : llvm::enumerate(cast<ArrayAttr>(argumentOf(call, 1))))
      if (integerOf(amount) != 0)
        padded.push_back(result().size() - 1 - (number / 2));
    addAllBut(padded);
  }

  void addAlong(AlongOneDim along) {
    const size_t rank = result().size();
    const Attribute given = argumentOf(call, along.argument);
    const auto dim = dimOf(given ? given : Builder(call.getContext()).getI64IntegerAttr(along.byDefault), rank);
    if (!dim)
      return;
    addAllBut(*dim);
    if (name == "cat" || name == "slice_backward")
      addSections(*dim);
    if (name == "slice_backward")
      for (Loop &loop : loops)
        loop.shapeArgument = 1;
    if ((name != "index_select" && name != "index_add") || shapes[1].size() != 1)
      return;
    Loop &loop = add("indices", shapes[1][0]);
    loop.ports[1] = Port::along(0);
    loop.ports[2] = Port::along(*dim);
    if (name == "index_add")
      loop.ports.front() = loop.ports.back() = Port::summed();
  }

  /// Sections of one size, as those of a fused projection are, repeat one loop.
  void addSections(size_t dim) {
    std::optional<Polynomial> section;
    for (const Sizes &shape : ArrayRef(shapes).take_front(inputs))
      if (productOf(shape) != 0 && std::exchange(section, shape[dim]).value_or(shape[dim]) != shape[dim])
        return;
    if (!section || !result()[dim].dividedBy(*section))
      return;
    if (const std::optional<int64_t> first = integerOf(argumentOf(call, 3));
        name == "slice_backward" &&
        (!first || *first < 0 || !Polynomial(*first).dividedBy(*section) || integerOf(argumentOf(call, 5)) != 1))
      return;
    Loop &loop = add("sections", *section);
    for (auto [port, shape] : llvm::zip_equal(loop.ports, shapes))
      if (productOf(shape) != 0)
        port = Port::along(dim);
  }

  void addReduction() {
    const Sizes &input = shapes[0];
    const auto list = dyn_cast_if_present<ArrayAttr>(argumentOf(call, 1));
    const bool keepsDims = result().size() == input.size();
    for (size_t dim = 0, next = 0; dim < input.size() && inputs == 1; ++dim) {
      const bool isReduced =
          !list || list.empty() || llvm::any_of(list, [&](Attribute each) { return dimOf(each, input.size()) == dim; });
      if (!isReduced || name == "sum")
        add("dim" + Twine(dim), input[dim]).ports = {Port::along(dim), isReduced ? Port::summed() : Port::along(next)};
      next += keepsDims || !isReduced ? 1 : 0;
    }
  }

  void addMatmul(compute::MatmulOp matmul) {
    const size_t lhs = portOf(&matmul.getLhsMutable());
    const size_t rank = result().size();
    for (auto [dim, size] : llvm::enumerate(result())) {
      Loop &loop = addBroadcast(dim, rank, size);
      loop.ports[lhs] = dim + 1 == rank ? Port() : Port::along(dim);
      loop.ports[lhs + 1] = dim + 2 == rank ? Port() : Port::along(dim);
      loop.name = std::array<StringRef, 3>{kColumns, "rows", "batch"}[rank - 1 - dim];
    }
    Loop &depth = add("depth", shapes[lhs].back());
    llvm::fill(depth.ports, Port::summed());
    depth.ports[lhs] = Port::along(rank - 1);
    depth.ports[lhs + 1] = Port::along(rank - 2);
  }

  void addAttention(compute::AnyAttentionOp attention) {
    const Sizes query = sizesOf(attention.getQuery());
    const Polynomial keyHeads = sizesOf(attention.getKey())[1];
    const auto meet = [&](Loop &loop, size_t dim, ArrayRef<StringRef> operands, size_t results) {
      SmallVector<size_t> ports = llvm::to_vector(llvm::seq(inputs, inputs + results));
      for (const StringRef each : operands)
        if (OpOperand *operand = attention.findOperand(each))
          ports.push_back(portOf(operand));
      for (const size_t port : ports)
        if (const std::optional<Polynomial> block = shapes[port][dim].dividedBy(loop.size))
          loop.ports[port] = Port::along(dim, *block);
    };
    const bool isBackward = attention.isBackward();
    meet(add("batch", query[0]), 0,
         {"gradient", "query", "key", "value", "output", "logsumexp", "mask", "query_groups", "key_groups"},
         isBackward ? 3 : 2);
    meet(add(kHeads, keyHeads), 1, {"gradient", "query", "key", "value", "output", "logsumexp", "mask"},
         isBackward ? 3 : 2);
    Loop &queries = add(kQueries, query[2]);
    meet(queries, 2, {"gradient", "query", "output", "logsumexp"}, isBackward ? 1 : 2);
    if (isBackward)
      queries.ports[inputs + 1] = queries.ports[inputs + 2] = Port::summed();
  }

  void addFusedLoss(compute::LinearCrossEntropyOp loss) {
    const Value ofInput = loss.getEachGradient()[0];
    const auto at = [&](Value result) { return inputs + cast<OpResult>(result).getResultNumber(); };
    Loop &rows = add("rows", shapes[0][0]);
    rows.ports[0] = rows.ports[inputs - 1] = rows.ports[inputs + 2] = Port::along(0);
    rows.ports[inputs] = Port::summed();
    for (const Value gradient : loss.getGradients())
      rows.ports[at(gradient)] = gradient == ofInput ? Port::along(0) : Port::summed();
    Loop &classes = add(kVocabulary, shapes[1][1]);
    classes.ports[1] = Port::along(1);
    if (loss.getBias())
      classes.ports[2] = Port::along(0);
    for (const Value gradient : loss.getGradients())
      classes.ports[at(gradient)] = gradient == ofInput ? Port::summed() : Port::along(0);
  }

  /// Forward takes (input, labels, weights, reduction), and backward (gradient, input, labels, weights, reduction, ...,
  /// total weight). Only a mean reads the last.
  void addLikelihood() {
    const size_t input = isa<compute::NllLossOp>(*call) ? 0 : 1;
    const std::optional<int64_t> reduction = integerOf(argumentOf(call, input + 3));
    if (shapes[input].size() != 2 || (reduction != 0 && reduction != 2))
      return;
    Loop &loop = add("rows", shapes[input][0]);
    loop.ports[input] = loop.ports[input + 1] = Port::along(0);
    if (input == 0) {
      loop.ports[inputs] = reduction == 0 ? Port::along(0) : Port::summed();
      loop.ports[inputs + 1] = Port::summed();
      return;
    }
    loop.ports[0] = reduction == 0 ? Port::along(0) : Port();
    loop.ports[inputs - 1] = {Role::Unread};
    loop.ports[inputs] = Port::along(0);
  }

  void addLayerNorm() {
    const bool isBackward = isa<compute::LayerNormBackwardOp>(*call);
    const size_t rank = shapes[0].size();
    const size_t normalised = cast<ArrayAttr>(argumentOf(call, isBackward ? 2 : 1)).size();
    for (size_t dim = 0; dim + normalised < rank; ++dim) {
      Loop &loop = add("dim" + Twine(dim), shapes[0][dim]);
      for (auto [number, port, shape] : llvm::enumerate(loop.ports, shapes))
        if (shape.size() == rank || number >= inputs)
          port = shape.size() == rank ? Port::along(dim) : Port::summed();
    }
  }

  /// Rows of a table that one tensor of indices names, and the sums that are their gradients.
  void addLookup() {
    auto scatter = dyn_cast<compute::ScatterRowsOp>(*call);
    const bool isEmbedding = compute::kindOf(call) == compute::Kind::Embedding;
    const auto list = dyn_cast_if_present<ArrayAttr>(argumentOf(call, 1));
    const bool hasOneIndex = list && list.size() == 1 && inputs > 1 && dtypeOf(call.getInputs()[1]).isInteger(64);
    const bool reads = isEmbedding || (name == "index" && hasOneIndex);
    const bool adds = name == "index_put" && hasOneIndex && integerOf(argumentOf(call, 3)) == 1 && inputs == 3 &&
                      shapes[2].size() + 1 == shapes[0].size() + shapes[1].size() &&
                      llvm::equal(shapes[1], ArrayRef(shapes[2]).take_front(shapes[1].size()));
    if (!reads && !adds && (!scatter || scatter.getAddend() || scatter.scalesByFrequency()))
      return;
    if (scatter && shapes[0].size() != shapes[1].size() + 1)
      return;
    for (auto [dim, size] : llvm::enumerate(shapes[1])) {
      const Port along = Port::along(dim);
      Loop &loop = add("dim" + Twine(dim), size);
      if (adds)
        loop.ports = {Port::summed(), along, along, Port::summed()};
      else
        loop.ports = {reads ? Port() : along, along, reads ? along : Port::summed()};
    }
    if (isEmbedding)
      add(kVocabulary, shapes[0][0]).ports = {Port::along(0), Port(), Port::summed()};
    if (scatter)
      add(kVocabulary, result()[0]).ports.back() = Port::along(0);
  }

  compute::CallOp call;
  StringRef name;
  size_t inputs;
  /// By port.
  SmallVector<Sizes, 4> shapes;
  SmallVector<Loop, 4> loops;
};

} // namespace

StringRef baseNameOf(compute::CallOp call) {
  StringRef name = call.getCallee();
  if (!name.consume_front("aten."))
    return name;
  name = name.split('.').first;
  name.consume_back("_");
  return name;
}

bool isUnread(compute::CallOp call, size_t input) {
  return input == 0 && llvm::is_contained({"new_zeros", "new_ones", "new_full", "new_empty"}, baseNameOf(call));
}

SmallVector<Value> tensorsAtPorts(compute::CallOp call) {
  SmallVector<Value> tensors(call.getInputs());
  llvm::append_range(tensors, call.getResults());
  return tensors;
}

bool Loop::sums() const {
  return llvm::any_of(ports, [](const Port &port) { return port.role == Role::Summed; });
}

std::optional<Cut> Loop::findCut(size_t port, Value tensor, const Cut &ofStorage, const compute::Bounds &bounds) const {
  const auto seen = ports[port].role == Role::Along ? findDimCut(Strided(tensor), ofStorage, bounds) : std::nullopt;
  const auto cut = seen && seen->dim == ports[port].dim ? seen->cut.inBlocksOf(ports[port].block) : std::nullopt;
  return cut && size.dividedBy(cut->period()) ? cut : std::nullopt;
}

SmallVector<Loop, 4> findLoops(compute::CallOp call, const compute::Bounds &bounds) {
  // The ranks of a pool must agree on what they send even after one has failed, and so on no size that is computed.
  if (call.isFence() || call.getConditionAttr() || !call.getDestinations().empty() ||
      !bounds.findComputedIn(call).empty() ||
      llvm::any_of(call.getResults(), [](Value result) { return !findDenseOrder(Strided(result)); }))
    return {};
  SmallVector<Loop, 4> loops = LoopFinder(call).run();
  llvm::erase_if(loops, [](const Loop &loop) { return loop.size == 1; });
  return loops;
}

std::optional<Loop> findTerms(compute::CallOp call, function_ref<bool(Value)> isPartial) {
  const StringRef name = baseNameOf(call);
  const size_t partials = llvm::count_if(call.getInputs(), isPartial);
  if (partials == 0 || !isPlain(call) || call.getNumResults() != 1 || !isa<FloatType>(dtypeOf(call.getResult(0))) ||
      !findDenseOrder(Strided(call.getResult(0))))
    return std::nullopt;
  // Truth values do not add up, and a term may overflow float16 where the sum does not.
  if (dtypeOf(call.getResult(0)).isF16() ||
      llvm::any_of(call.getInputs(), [&](Value input) { return isPartial(input) && !isa<FloatType>(dtypeOf(input)); }))
    return std::nullopt;
  const auto isNumber = [&](Value input) { return isPartial(input) || sizesOf(input).empty(); };
  const bool scales =
      (name == "mul" || (name == "div" && tensorOf(call, 0) && isPartial(tensorOf(call, 0)) && !argumentOf(call, 2))) &&
      partials == 1 && llvm::all_of(call.getInputs(), isNumber);
  const bool adds = ((name == "add" || name == "sub") && call.getInputs().size() == 2) ||
                    llvm::is_contained({"_to_copy", "clone", "neg", "sum", "cat", "slice_backward"}, name);
  if (!scales && !adds)
    return std::nullopt;
  Loop loop{kTerms.str(), 1, {}};
  for (const Value input : call.getInputs())
    loop.ports.push_back(adds || isPartial(input) ? Port::summed() : Port());
  loop.ports.push_back(Port::summed());
  return loop;
}

} // namespace fsdpc::partition
