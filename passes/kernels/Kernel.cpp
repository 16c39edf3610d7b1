#include "passes/kernels/Kernel.h"

using namespace mlir;

namespace fsdpc {
namespace {

constexpr size_t kMaxPieces = 8;
constexpr size_t kMaxNodes = 256;

using Kind = Kernel::Node::Kind;

/// Follows elements back from a kernel's outputs to what it loads, for one piece.
class Tracer {
public:
  Tracer(const FusionFacts &facts, ArrayRef<Value> members, Kernel &kernel, const Polynomial &columns, bool maySplit)
      : facts(facts), members(members), kernel(kernel), loops(kernel.loops), firstNode(kernel.nodes.size()),
        maySplit(maySplit) {
    loops.back() = columns;
  }

  std::optional<Kernel::Store> store(Value output, int64_t firstColumn) {
    if (facts.find(output)->kind == Fusible::Kind::ColumnSum)
      return storeColumnSums(output, firstColumn);
    const Polynomial elements = productOf(facts.find(output)->axes);
    const bool isPerRow = elements != productOf(kernel.loops);
    const ArrayRef<Polynomial> own = ArrayRef(kernel.loops).drop_back(isPerRow ? 1 : 0);
    if (elements != productOf(own) || own.empty() || (isPerRow && maySplit))
      return std::nullopt;
    const std::optional<size_t> node = trace(output, densePlace(own, firstColumn));
    const Kernel::Scope scope = isPerRow ? Kernel::Scope::Row : Kernel::Scope::Element;
    return node ? std::optional(Kernel::Store{output, *node, scope}) : std::nullopt;
  }

  /// After a failure: the tensor that could not be computed here, or how many columns could be.
  Value obstacle;
  std::optional<int64_t> fittingColumns;

private:
  size_t column() const { return loops.size() - 1; }

  static Linear densePlace(ArrayRef<Polynomial> sizes, const Polynomial &offset) {
    Linear place{offset, {}};
    for (size_t loop = 0; loop < sizes.size(); ++loop)
      place = place + (Linear::counter(loop) * productOf(sizes.drop_front(loop + 1)));
    return place;
  }

  std::optional<Kernel::Store> storeColumnSums(Value output, int64_t firstColumn) {
    const Fusible &sum = *facts.find(output);
    if (sum.loops.back() != kernel.loops.back() || productOf(sum.loops) != productOf(kernel.loops))
      return std::nullopt;
    kernel.computed.insert(output);
    const auto node = trace(sum.operands[0].base, densePlace(kernel.loops, sum.operands[0].offset + firstColumn));
    return node ? std::optional(Kernel::Store{output, *node, Kernel::Scope::Column}) : std::nullopt;
  }

  std::optional<size_t> trace(Value tensor, const Linear &place) {
    for (size_t number = firstNode; number < kernel.nodes.size(); ++number)
      if (kernel.nodes[number].tensor == tensor && kernel.nodes[number].place == place)
        return number;
    const bool isMember = llvm::is_contained(members, tensor);
    if (!isMember && !facts.isInlined(tensor))
      return add({tensor, place, Kind::Load, {}});
    const Fusible &op = *facts.find(tensor);
    // A column's sum is complete only after the kernel.
    const auto indices =
        op.kind == Fusible::Kind::ColumnSum ? std::nullopt : locate(place, loops, op.axes, facts.bounds);
    std::optional<size_t> node;
    if (indices && kernel.nodes.size() < kMaxNodes && (isMember || op.operands.empty() || !isRepeatedInEachRow(place)))
      node = op.kind == Fusible::Kind::Join ? traceJoin(op, *indices, place) : traceCall(op, *indices, place);
    if (!node && !obstacle)
      obstacle = tensor;
    kernel.computed.insert(tensor);
    return node;
  }

  /// Such a tensor is smaller than the kernel's, so it is cheaper to compute it once.
  bool isRepeatedInEachRow(const Linear &place) const {
    return place.stepOf(column()) != 0 && llvm::is_contained(place.steps, 0);
  }

  static Linear placeIn(const Fusible::Operand &operand, ArrayRef<Linear> indices) {
    Linear place{operand.offset, {}};
    for (auto [index, stride] : llvm::zip_equal(indices, operand.strides))
      place = place + (index * stride);
    return place;
  }

  bool varies(size_t number) const {
    const Kernel::Node &node = kernel.nodes[number];
    return node.kind == Kind::Load ? node.place.stepOf(column()) != 0
                                   : node.kind == Kind::Elementwise && node.place.stepOf(column()) != 0 &&
                                         llvm::any_of(node.inputs, [&](size_t input) { return varies(input); });
  }

  std::optional<size_t> traceCall(const Fusible &op, ArrayRef<Linear> indices, const Linear &place) {
    const bool reduces = op.kind == Fusible::Kind::Reduction;
    if (reduces && (place.stepOf(column()) != 0 || op.loops.back() != loops.back()))
      return std::nullopt;
    Kernel::Node node{compute::CallOp(op.call).getResult(0), place, reduces ? Kind::Reduction : Kind::Elementwise, {}};
    for (const Fusible::Operand &operand : op.operands) {
      const auto input =
          trace(operand.base, placeIn(operand, indices) + (reduces ? Linear::counter(column()) : Linear()));
      if (!input)
        return std::nullopt;
      node.inputs.push_back(*input);
    }
    // A `linalg` op takes the length of a row from what it loads.
    return reduces && !varies(node.inputs[0]) ? std::nullopt : std::optional(add(node));
  }

  std::optional<size_t> traceJoin(const Fusible &op, SmallVector<Linear, 4> indices, const Linear &place) {
    Linear &index = indices[op.joinedAxis];
    const std::optional<int64_t> first = index.offset.asConstant();
    if (!first)
      return std::nullopt;
    const auto *operand = llvm::find_if(op.operands, [&](const Fusible::Operand &each) { return each.end > *first; });
    const bool isGap = operand == op.operands.end() || operand->start > *first;
    const int64_t end = operand == op.operands.end() ? *op.axes[op.joinedAxis].asConstant()
                        : isGap                      ? operand->start
                                                     : operand->end;
    if (!(Polynomial(end - 1) - index.atEnd(loops)).isNonNegative(facts.bounds)) {
      if (maySplit && loops.back().asConstant() && index == Linear::counter(column()) + Linear{*first, {}})
        fittingColumns = end - *first;
      return std::nullopt;
    }
    if (isGap)
      return add({compute::CallOp(op.call).getResult(0), place, Kind::Zero, {}});
    index.offset = *first - operand->start;
    return trace(operand->base, placeIn(*operand, indices));
  }

  size_t add(Kernel::Node node) {
    kernel.nodes.push_back(std::move(node));
    return kernel.nodes.size() - 1;
  }

  const FusionFacts &facts;
  ArrayRef<Value> members;
  Kernel &kernel;
  Sizes loops;
  size_t firstNode;
  bool maySplit;
};

/// Column sums need a single loop over the rows, whose length a `linalg` op takes from what it loads.
bool canSumColumns(Kernel kernel) {
  kernel.mergeLoops();
  if (kernel.loops.size() != 2 || (kernel.reduces() && kernel.loops[1].asConstant() > kMaxSummedColumns))
    return false;
  SmallVector<bool> followsRows;
  for (const Kernel::Node &node : kernel.nodes)
    followsRows.push_back((node.kind == Kind::Load && node.place.stepOf(0) != 0) ||
                          llvm::any_of(node.inputs, [&](size_t input) { return followsRows[input]; }));
  return llvm::all_of(kernel.pieces, [&](const Kernel::Piece &piece) {
    return llvm::all_of(piece.stores, [&](const Kernel::Store &store) {
      return store.scope != Kernel::Scope::Column || followsRows[store.node];
    });
  });
}

} // namespace

std::optional<Kernel> Kernel::build(const FusionFacts &facts, const Sizes &loops, ArrayRef<Value> members,
                                    ArrayRef<Value> outputs, Value &obstacle) {
  obstacle = nullptr;
  if (loops.empty())
    return std::nullopt;
  const bool maySplit = llvm::all_of(members, [&](Value each) {
    return facts.find(each)->kind != Fusible::Kind::Reduction && productOf(facts.find(each)->loops) == productOf(loops);
  });
  Kernel kernel;
  kernel.loops = loops;
  for (Piece piece{0, loops.back(), {}}; piece.columns != 0;) {
    const size_t earlierNodes = kernel.nodes.size();
    Tracer tracer(facts, members, kernel, piece.columns, maySplit && kernel.pieces.size() + 1 < kMaxPieces);
    for (const Value output : outputs) {
      const std::optional<Store> store = tracer.store(output, piece.first);
      if (!store)
        break;
      piece.stores.push_back(*store);
    }
    if (piece.stores.size() == outputs.size()) {
      kernel.pieces.push_back(piece);
      const std::optional<int64_t> done = piece.columns.asConstant();
      piece = {piece.first + done.value_or(0), done ? loops.back() - piece.first - *done : 0, {}};
    } else if (tracer.fittingColumns) {
      kernel.nodes.resize(earlierNodes);
      piece = {piece.first, *tracer.fittingColumns, {}};
    } else {
      obstacle = tracer.obstacle;
      return std::nullopt;
    }
  }
  return !kernel.stores(Scope::Column) || canSumColumns(kernel) ? std::optional(std::move(kernel)) : std::nullopt;
}

void Kernel::mergeLoops() {
  const bool keepsRows = reduces() || pieces.size() > 1 || stores(Scope::Row) || stores(Scope::Column);
  for (size_t inner = loops.size() - (keepsRows ? 2 : 1); inner > 0 && inner < loops.size(); --inner) {
    if (llvm::any_of(nodes, [&](const Node &node) {
          return node.kind == Kind::Load && node.place.stepOf(inner - 1) != node.place.stepOf(inner) * loops[inner];
        }))
      continue;
    loops[inner] = loops[inner] * loops[inner - 1];
    loops.erase(loops.begin() + inner - 1);
    for (Node &node : nodes)
      if (inner - 1 < node.place.steps.size())
        node.place.steps.erase(node.place.steps.begin() + inner - 1);
  }
  if (pieces.size() == 1)
    pieces[0].columns = loops.back();
}

bool Kernel::stores(Scope scope) const {
  return !pieces.empty() && llvm::any_of(pieces[0].stores, [&](const Store &store) { return store.scope == scope; });
}

bool Kernel::reduces() const {
  return llvm::any_of(nodes, [](const Node &node) { return node.kind == Kind::Reduction; });
}

llvm::SetVector<Value> Kernel::loads() const {
  llvm::SetVector<Value> tensors;
  for (const Node &node : nodes)
    if (node.kind == Kind::Load)
      tensors.insert(node.tensor);
  return tensors;
}

} // namespace fsdpc
