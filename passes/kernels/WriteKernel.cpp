// A kernel's graph as a function of `linalg` ops on memrefs.

#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/Dialect/MemRef/IR/MemRef.h"
#include "passes/Builders.h"
#include "passes/Passes.h"
#include "passes/analysis/Calls.h"
#include "passes/kernels/Elementwise.h"
#include "passes/kernels/Library.h"
#include "passes/kernels/Tiling.h"
#include "llvm/ADT/StringExtras.h"

using namespace mlir;

namespace fsdpc {
namespace {

using Kind = Kernel::Node::Kind;
using Scope = Kernel::Scope;

int64_t staticOrDynamic(const Polynomial &size) { return size.asConstant().value_or(ShapedType::kDynamic); }

class Writer {
public:
  Writer(OpBuilder &caller, const Kernel &kernel, std::optional<Tiling> tiling)
      : caller(caller), builder(caller.getUnknownLoc(), caller.getContext()), kernel(kernel), tiling(tiling),
        rank(kernel.loops.size()),
        function(func::FuncOp::create(builder.getLoc(), kUnnamedKernel, builder.getFunctionType({}, {}))),
        memrefs(kernel.nodes.size()) {
    builder.setInsertionPointToStart(function->addEntryBlock());
    (*function)->setAttr(kLoopsAttribute,
                         builder.getDenseI64ArrayAttr(llvm::map_to_vector(kernel.loops, staticOrDynamic)));
    for (const Polynomial &size : kernel.loops)
      if (passIfDynamic(size))
        dynamicLoops.push_back(addArgument(builder.getIndexType()));
  }

  SmallVector<Value> write(SymbolTable &kernels) {
    for (const Kernel::Piece &piece : kernel.pieces)
      for (const Kernel::Store &store : piece.stores)
        addInputs(store.node, piece.columns);
    SmallVector<Value> outputs;
    for (const Kernel::Store &store : kernel.pieces[0].stores)
      outputs.push_back(addOutput(store));
    for (auto [number, node] : llvm::enumerate(kernel.nodes))
      if (node.kind == Kind::Reduction)
        writeReduction(number);
    for (const Kernel::Piece &piece : kernel.pieces) {
      for (const Scope scope : {Scope::Row, Scope::Element})
        writeStores(piece, outputs, scope);
      for (auto [store, output] : llvm::zip_equal(piece.stores, outputs))
        if (store.scope == Scope::Column)
          writePartialSums(store.node, columnsOf(output, piece));
    }
    func::ReturnOp::create(builder);
    function->setType(builder.getFunctionType(function->front().getArgumentTypes(), {}));
    if (tiling) {
      tiling->write(*function);
      for (const auto &[argument, bytes] : alignments)
        function->setArgAttr(argument, kAlignmentAttribute, builder.getI64IntegerAttr(bytes));
      (*function)->setAttr(kNumbersAttribute, builder.getDenseI64ArrayAttr(numberPlaces));
    }
    return call(addKernel(std::move(function), "fused_" + firstOperators() + "_", kernels));
  }

private:
  struct Operand {
    Value memref;
    AffineMap map;
  };

  SmallVector<Value> call(StringAttr name) {
    SmallVector<CallArgument> arguments = {name, sizeArgument(productOf(ArrayRef(kernel.loops).drop_back())),
                                           sizeArgument(kernel.loops.back())};
    if (tiling)
      arguments = {name, sizeArgument(Polynomial(tiling->countBlocks(kernel, builder.getContext()))),
                   sizeArgument(tiling->threads)};
    llvm::append_range(arguments, numbers);
    llvm::append_range(arguments, inputs);
    const ArrayRef<Kernel::Store> stores = kernel.pieces[0].stores;
    const auto types = llvm::map_to_vector(stores, [&](const Kernel::Store &store) -> Type {
      if (store.scope != Scope::Column)
        return store.tensor.getType();
      return compute::TensorType::get(builder.getF32Type(), {tiling->teams, *kernel.loops.back().asConstant()});
    });
    SmallVector<Value> results =
        createCall(caller, stores.back().tensor.getLoc(), kKernelCallee, arguments, types).getResults();
    for (auto [store, result] : llvm::zip_equal(stores, results))
      if (store.scope == Scope::Column)
        result = addPartialSums(result, store.tensor);
    return results;
  }

  /// The teams' rows are few, and are summed in a fixed order.
  Value addPartialSums(Value partials, Value original) {
    const Location loc = original.getLoc();
    const auto type = compute::TensorType::get(builder.getF32Type(), {*kernel.loops.back().asConstant()});
    Value sums =
        createCall(caller, loc, "aten.sum.dim_IntList", {partials, builder.getI64ArrayAttr({0})}, type).getResult(0);
    if (!dtypeOf(original).isF32())
      sums = createCast(caller, loc, sums, type.withElementType(dtypeOf(original))).getResult(0);
    return createView(caller, sums, original.getType());
  }

  AffineExpr exprOf(const Polynomial &size) { return size.toExpr(builder.getContext()); }

  Attribute sizeArgument(const Polynomial &size) {
    const std::optional<int64_t> constant = size.asConstant();
    return constant ? Attribute(builder.getI64IntegerAttr(*constant))
                    : builder.getAttr<compute::SizeAttr>(exprOf(size));
  }

  /// A GPU's kernel gets equal sizes as one number, so that its operands share their index arithmetic.
  bool passIfDynamic(const Polynomial &size) {
    if (size.asConstant())
      return false;
    const Attribute number = sizeArgument(size);
    if (!tiling || !llvm::is_contained(numbers, number))
      numbers.push_back(number);
    numberPlaces.push_back(llvm::find(numbers, number) - numbers.begin());
    return true;
  }

  Value addArgument(Type type) { return function->front().addArgument(type, builder.getLoc()); }

  Value addMemref(Type dtype, ArrayRef<Polynomial> sizes, ArrayRef<Polynomial> strides) {
    for (const Polynomial &stride : strides)
      passIfDynamic(stride);
    const auto layout = builder.getAttr<StridedLayoutAttr>(0, llvm::map_to_vector(strides, staticOrDynamic));
    return addArgument(MemRefType::get(llvm::map_to_vector(sizes, staticOrDynamic), kernelTypeOf(dtype), layout));
  }

  void addInputs(size_t number, const Polynomial &columns) {
    const Kernel::Node &node = kernel.nodes[number];
    if (!visited.insert(number).second)
      return;
    for (const size_t input : node.inputs)
      addInputs(input, columns);
    if (node.kind != Kind::Load)
      return;
    // A GPU's thread computes all pieces, which then share a load.
    for (const auto &[other, itsColumns] : tiling ? loads : decltype(loads)()) {
      if (kernel.nodes[other].tensor == node.tensor && kernel.nodes[other].place == node.place &&
          itsColumns == columns) {
        memrefs[number] = memrefs[other];
        return;
      }
    }
    loads.emplace_back(number, columns);
    Sizes sizes;
    Sizes strides;
    SmallVector<AffineExpr> loops;
    for (auto [loop, step] : llvm::enumerate(node.place.steps)) {
      if (step != 0) {
        sizes.push_back(loop + 1 == rank ? columns : kernel.loops[loop]);
        strides.push_back(step);
        loops.push_back(builder.getAffineDimExpr(loop));
      }
    }
    memrefs[number] = {addMemref(dtypeOf(node.tensor), sizes, strides),
                       AffineMap::get(rank, 0, loops, builder.getContext())};
    if (const int64_t bytes = alignmentOf(node, rank);
        tiling && bytes < kVectorBytes && node.place.stepOf(rank - 1) == 1)
      alignments.emplace_back(function->front().getNumArguments() - 1, bytes);
    const auto expressions = [&](ArrayRef<Polynomial> list) {
      return llvm::map_to_vector(list, [&](const Polynomial &each) { return exprOf(each); });
    };
    const auto type =
        builder.getType<compute::TensorType>(dtypeOf(node.tensor), expressions(sizes), expressions(strides));
    const auto offset =
        node.place.offset == 0 ? nullptr : builder.getAttr<compute::SizeAttr>(exprOf(node.place.offset));
    inputs.push_back(compute::ViewOp::create(caller, node.tensor.getLoc(), type, node.tensor, offset));
  }

  Value addOutput(const Kernel::Store &store) {
    if (store.scope == Scope::Column)
      return addMemref(builder.getF32Type(), {tiling->teams, kernel.loops.back()}, {kernel.loops.back(), 1});
    const ArrayRef<Polynomial> sizes = ArrayRef(kernel.loops).drop_back(store.scope == Scope::Row ? 1 : 0);
    const auto strides = llvm::map_to_vector<4>(llvm::seq(sizes.size()),
                                                [&](size_t loop) { return productOf(sizes.drop_front(loop + 1)); });
    return addMemref(dtypeOf(store.tensor), sizes, strides);
  }

  /// The loads and reductions that a node's element is computed from.
  void findSources(size_t number, llvm::SetVector<size_t> &sources, DenseSet<size_t> &seen) const {
    const Kernel::Node &node = kernel.nodes[number];
    if (!seen.insert(number).second)
      return;
    if (node.kind == Kind::Load || node.kind == Kind::Reduction)
      sources.insert(number);
    else
      for (const size_t input : node.inputs)
        findSources(input, sources, seen);
  }

  /// The gradients of two slices are padded with zeros and added. A GPU skips that sum, which could only turn -0 to 0.
  std::optional<size_t> findAddendBesideGap(const Kernel::Node &node) const {
    if (node.inputs.size() != 2 || calleeOf(node) != "aten.add.Tensor" ||
        argumentOf(node.tensor.getDefiningOp<compute::CallOp>(), 2))
      return std::nullopt;
    for (const size_t side : {0, 1})
      if (const size_t other = node.inputs[1 - side]; kernel.nodes[node.inputs[side]].kind == Kind::Zero &&
                                                      dtypeOf(kernel.nodes[other].tensor) == dtypeOf(node.tensor))
        return other;
    return std::nullopt;
  }

  Value emit(size_t number, DenseMap<size_t, Value> &elements) {
    if (const Value known = elements.lookup(number))
      return known;
    const Kernel::Node &node = kernel.nodes[number];
    if (const std::optional<size_t> other = tiling ? findAddendBesideGap(node) : std::nullopt)
      return emit(*other, elements);
    const auto operands = llvm::map_to_vector(node.inputs, [&](size_t input) { return emit(input, elements); });
    const Value element = node.kind == Kind::Zero
                              ? emitConstant(builder, 0, dtypeOf(node.tensor))
                              : emitElementwise(builder, node.tensor.getDefiningOp<compute::CallOp>(), operands);
    return elements[number] = element;
  }

  StringRef calleeOf(const Kernel::Node &node) const {
    return node.tensor.getDefiningOp<compute::CallOp>().getCallee();
  }

  /// What a reduction's call yields, given the f32 that was accumulated.
  Value finishReduction(const Kernel::Node &node, Value total) {
    if (calleeOf(node) == "aten.mean.dim")
      total = arith::DivFOp::create(
          builder, total,
          emitConstant(builder, static_cast<double>(*kernel.loops.back().asConstant()), total.getType()));
    return emitConversion(builder, total, dtypeOf(node.tensor));
  }

  /// An op whose outputs are indexed by `place`. It reduces along each loop that is not one of those indices.
  /// `finish` gets the nodes' elements and the outputs' old ones.
  void writeGeneric(ArrayRef<size_t> nodes, ValueRange outputs, AffineMap place,
                    function_ref<SmallVector<Value>(SmallVector<Value>, ValueRange)> finish) {
    const unsigned loops = place.getNumDims();
    llvm::SetVector<size_t> sources;
    DenseSet<size_t> seen;
    for (const size_t node : nodes)
      findSources(node, sources, seen);
    SmallVector<Value> operands;
    SmallVector<AffineMap> maps;
    for (const size_t source : sources) {
      operands.push_back(memrefs[source].memref);
      maps.push_back(AffineMap::get(loops, 0, memrefs[source].map.getResults(), builder.getContext()));
    }
    maps.append(outputs.size(), place);
    const auto iterators = llvm::map_to_vector(llvm::seq(loops), [&](unsigned loop) {
      return place.getResultPosition(builder.getAffineDimExpr(loop)) ? utils::IteratorType::parallel
                                                                     : utils::IteratorType::reduction;
    });
    linalg::GenericOp::create(
        builder, operands, outputs, maps, iterators, [&](OpBuilder &inside, Location /*loc*/, ValueRange arguments) {
          const OpBuilder::InsertionGuard guard(builder);
          builder.setInsertionPointToEnd(inside.getInsertionBlock());
          DenseMap<size_t, Value> elements;
          for (auto [source, element] : llvm::zip(sources, arguments))
            elements[source] =
                kernel.nodes[source].kind == Kind::Reduction ? finishReduction(kernel.nodes[source], element) : element;
          auto values = llvm::map_to_vector(nodes, [&](size_t node) { return emit(node, elements); });
          linalg::YieldOp::create(builder, finish(std::move(values), arguments.drop_front(sources.size())));
        });
  }

  AffineMap rowMap() { return builder.getMultiDimIdentityMap(rank).getMajorSubMap(rank - 1); }

  void writeReduction(size_t number) {
    const Kernel::Node &node = kernel.nodes[number];
    const bool isMaximum = calleeOf(node) == "aten.amax";
    const Type f32 = builder.getF32Type();
    const auto type = MemRefType::get(llvm::map_to_vector(ArrayRef(kernel.loops).drop_back(), staticOrDynamic), f32);
    const Value totals =
        memref::AllocaOp::create(builder, type, ArrayRef(dynamicLoops).take_front(type.getNumDynamicDims()));
    linalg::FillOp::create(builder, emitConstant(builder, isMaximum ? -HUGE_VAL : 0, f32), totals);
    writeGeneric(node.inputs, totals, rowMap(), [&](const SmallVector<Value> &elements, ValueRange old) {
      const Value element = emitConversion(builder, elements[0], f32);
      return SmallVector<Value>{isMaximum ? Value(arith::MaximumFOp::create(builder, old[0], element))
                                          : arith::AddFOp::create(builder, old[0], element)};
    });
    memrefs[number] = {totals, rowMap()};
  }

  /// Row `t` of the output sums the rows `t`, `t + teams`, and so on.
  void writePartialSums(size_t node, Value output) {
    linalg::FillOp::create(builder, emitConstant(builder, 0, builder.getF32Type()), output);
    const auto place = AffineMap::get(
        rank, 0, {builder.getAffineDimExpr(0) % tiling->teams, builder.getAffineDimExpr(1)}, builder.getContext());
    writeGeneric(node, output, place, [&](const SmallVector<Value> &elements, ValueRange old) {
      const Value element = emitConversion(builder, elements[0], builder.getF32Type());
      return SmallVector<Value>{arith::AddFOp::create(builder, old[0], element)};
    });
  }

  Value columnsOf(Value output, const Kernel::Piece &piece) {
    if (kernel.pieces.size() == 1)
      return output;
    auto type = cast<MemRefType>(output.getType());
    SmallVector<OpFoldResult> offsets(rank, builder.getIndexAttr(0));
    SmallVector<OpFoldResult> sizes =
        getMixedValues(type.getShape(), ArrayRef(dynamicLoops).take_front(type.getNumDynamicDims()), builder);
    offsets.back() = builder.getIndexAttr(piece.first);
    sizes.back() = builder.getIndexAttr(*piece.columns.asConstant());
    return memref::SubViewOp::create(builder, output, offsets, sizes,
                                     SmallVector<OpFoldResult>(rank, builder.getIndexAttr(1)))
        .getResult();
  }

  void writeStores(const Kernel::Piece &piece, ArrayRef<Value> outputs, Scope scope) {
    SmallVector<size_t> nodes;
    SmallVector<Value> targets;
    for (auto [store, output] : llvm::zip_equal(piece.stores, outputs)) {
      if (store.scope == scope) {
        nodes.push_back(store.node);
        targets.push_back(columnsOf(output, piece));
      }
    }
    if (!nodes.empty())
      writeGeneric(nodes, targets, builder.getMultiDimIdentityMap(rank - (scope == Scope::Row ? 1 : 0)),
                   [](SmallVector<Value> elements, ValueRange /*old*/) { return elements; });
  }

  /// They name the kernel in a profile.
  std::string firstOperators() const {
    constexpr size_t kNamedOperators = 5;
    llvm::SetVector<StringRef> names;
    for (Value tensor : kernel.computed)
      names.insert(tensor.getDefiningOp<compute::CallOp>().getCallee().split('.').second.split('.').first.ltrim('_'));
    return llvm::join(names.getArrayRef().take_front(kNamedOperators), "_");
  }

  OpBuilder &caller;
  ImplicitLocOpBuilder builder;
  const Kernel &kernel;
  /// Only for a GPU.
  std::optional<Tiling> tiling;
  size_t rank;
  OwningOpRef<func::FuncOp> function;
  /// By node, for loads and reductions.
  std::vector<Operand> memrefs;
  DenseSet<size_t> visited;
  SmallVector<Value> dynamicLoops;
  /// What the call passes: the dynamic sizes of loops, then the dynamic strides of each memref.
  SmallVector<Attribute> numbers;
  SmallVector<int64_t> numberPlaces;
  SmallVector<Value> inputs;
  /// The node of each input, and the columns of its piece.
  SmallVector<std::pair<size_t, Polynomial>, 0> loads;
  /// By the function's argument.
  SmallVector<std::pair<unsigned, int64_t>> alignments;
};

} // namespace

SmallVector<Value> writeKernel(OpBuilder &builder, Kernel kernel, const FusionFacts &facts, SymbolTable &kernels) {
  kernel.mergeLoops();
  const auto tiling = facts.isGpu ? std::optional(Tiling::choose(kernel, facts.bounds)) : std::nullopt;
  return Writer(builder, kernel, tiling).write(kernels);
}

} // namespace fsdpc
