// A kernel's graph as a function of `linalg` ops on memrefs.

#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/Dialect/MemRef/IR/MemRef.h"
#include "passes/Passes.h"
#include "passes/analysis/Calls.h"
#include "passes/fusion/Elementwise.h"
#include "passes/fusion/Kernel.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/xxhash.h"

using namespace mlir;

namespace fsdpc {
namespace {

using Kind = Kernel::Node::Kind;

/// Two loops become one where every load runs on from the inner into the outer.
void mergeLoops(Kernel &kernel) {
  const bool keepsRows =
      kernel.reduces() || kernel.pieces.size() > 1 ||
      llvm::any_of(kernel.pieces[0].stores, [](const Kernel::Store &store) { return store.isPerRow; });
  for (size_t inner = kernel.loops.size() - (keepsRows ? 2 : 1); inner > 0 && inner < kernel.loops.size(); --inner) {
    if (llvm::any_of(kernel.nodes, [&](const Kernel::Node &node) {
          return node.kind == Kind::Load &&
                 node.place.stepOf(inner - 1) != node.place.stepOf(inner) * kernel.loops[inner];
        }))
      continue;
    kernel.loops[inner] = kernel.loops[inner] * kernel.loops[inner - 1];
    kernel.loops.erase(kernel.loops.begin() + inner - 1);
    for (Kernel::Node &node : kernel.nodes)
      if (inner - 1 < node.place.steps.size())
        node.place.steps.erase(node.place.steps.begin() + inner - 1);
  }
  if (kernel.pieces.size() == 1)
    kernel.pieces[0].columns = kernel.loops.back();
}

int64_t staticOrDynamic(const Polynomial &size) { return size.asConstant().value_or(ShapedType::kDynamic); }

class Writer {
public:
  Writer(OpBuilder &caller, const Kernel &kernel)
      : caller(caller), builder(caller.getUnknownLoc(), caller.getContext()), kernel(kernel), rank(kernel.loops.size()),
        function(func::FuncOp::create(builder.getLoc(), "kernel", builder.getFunctionType({}, {}))),
        memrefs(kernel.nodes.size()) {
    builder.setInsertionPointToStart(function->addEntryBlock());
    (*function)->setAttr(kLoopsAttribute,
                         builder.getDenseI64ArrayAttr(llvm::map_to_vector(kernel.loops, staticOrDynamic)));
    for (const Polynomial &size : kernel.loops)
      if (passIfDynamic(size))
        dynamicLoops.push_back(addArgument(builder.getIndexType()));
  }

  compute::CallOp write(SymbolTable &kernels) {
    for (const Kernel::Piece &piece : kernel.pieces)
      for (const Kernel::Store &store : piece.stores)
        addInputs(store.node, piece.columns);
    SmallVector<Value> outputs;
    for (const Kernel::Store &store : kernel.pieces[0].stores)
      outputs.push_back(addOutput(store));
    for (auto [number, node] : llvm::enumerate(kernel.nodes))
      if (node.kind == Kind::Reduction)
        writeReduction(number);
    for (const Kernel::Piece &piece : kernel.pieces)
      for (const bool isPerRow : {true, false})
        writeStores(piece, outputs, isPerRow);
    func::ReturnOp::create(builder);
    function->setType(builder.getFunctionType(function->front().getArgumentTypes(), {}));

    const StringAttr name = nameAfterContents();
    function->setSymNameAttr(name);
    if (kernels.lookup(name) == nullptr)
      kernels.insert(function.release());
    SmallVector<CallArgument> arguments = {name, sizeArgument(productOf(ArrayRef(kernel.loops).drop_back())),
                                           sizeArgument(kernel.loops.back()), builder.getBoolAttr(kernel.reduces())};
    llvm::append_range(arguments, numbers);
    llvm::append_range(arguments, inputs);
    const auto types =
        llvm::map_to_vector(kernel.pieces[0].stores, [](const Kernel::Store &store) { return store.tensor.getType(); });
    return createCall(caller, kernel.pieces[0].stores.back().tensor.getLoc(), kKernelCallee, arguments, types);
  }

private:
  struct Operand {
    Value memref;
    AffineMap map;
  };

  AffineExpr exprOf(const Polynomial &size) { return size.toExpr(builder.getContext()); }

  Attribute sizeArgument(const Polynomial &size) {
    const std::optional<int64_t> constant = size.asConstant();
    return constant ? Attribute(builder.getI64IntegerAttr(*constant))
                    : builder.getAttr<compute::SizeAttr>(exprOf(size));
  }

  bool passIfDynamic(const Polynomial &size) {
    if (!size.asConstant())
      numbers.push_back(sizeArgument(size));
    return !size.asConstant();
  }

  Value addArgument(Type type) { return function->front().addArgument(type, builder.getLoc()); }

  Value addMemref(Type dtype, ArrayRef<Polynomial> sizes, ArrayRef<Polynomial> strides) {
    for (const Polynomial &stride : strides)
      passIfDynamic(stride);
    const auto layout = builder.getAttr<StridedLayoutAttr>(0, llvm::map_to_vector(strides, staticOrDynamic));
    return addArgument(MemRefType::get(llvm::map_to_vector(sizes, staticOrDynamic), dtype, layout));
  }

  void addInputs(size_t number, const Polynomial &columns) {
    const Kernel::Node &node = kernel.nodes[number];
    if (!visited.insert(number).second)
      return;
    for (const size_t input : node.inputs)
      addInputs(input, columns);
    if (node.kind != Kind::Load)
      return;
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
    const ArrayRef<Polynomial> sizes = ArrayRef(kernel.loops).drop_back(store.isPerRow ? 1 : 0);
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

  Value emit(size_t number, DenseMap<size_t, Value> &elements) {
    if (const Value known = elements.lookup(number))
      return known;
    const Kernel::Node &node = kernel.nodes[number];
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

  /// An op over the first `loops` loops. `finish` gets the nodes' elements and the outputs' old ones.
  void writeGeneric(ArrayRef<size_t> nodes, ValueRange outputs, size_t loops, bool reduces,
                    function_ref<SmallVector<Value>(SmallVector<Value>, ValueRange)> finish) {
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
    maps.append(outputs.size(), builder.getMultiDimIdentityMap(loops).getMajorSubMap(loops - (reduces ? 1 : 0)));
    SmallVector<utils::IteratorType> iterators(loops, utils::IteratorType::parallel);
    iterators.back() = reduces ? utils::IteratorType::reduction : utils::IteratorType::parallel;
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

  void writeReduction(size_t number) {
    const Kernel::Node &node = kernel.nodes[number];
    const bool isMaximum = calleeOf(node) == "aten.amax";
    const Type f32 = builder.getF32Type();
    const auto type = MemRefType::get(llvm::map_to_vector(ArrayRef(kernel.loops).drop_back(), staticOrDynamic), f32);
    const Value totals =
        memref::AllocaOp::create(builder, type, ArrayRef(dynamicLoops).take_front(type.getNumDynamicDims()));
    linalg::FillOp::create(builder, emitConstant(builder, isMaximum ? -HUGE_VAL : 0, f32), totals);
    writeGeneric(node.inputs, totals, rank, /*reduces=*/true, [&](const SmallVector<Value> &elements, ValueRange old) {
      const Value element = emitConversion(builder, elements[0], f32);
      return SmallVector<Value>{isMaximum ? Value(arith::MaximumFOp::create(builder, old[0], element))
                                          : arith::AddFOp::create(builder, old[0], element)};
    });
    memrefs[number] = {totals, builder.getMultiDimIdentityMap(rank).getMajorSubMap(rank - 1)};
  }

  Value columnsOf(Value output, const Kernel::Piece &piece) {
    SmallVector<OpFoldResult> offsets(rank, builder.getIndexAttr(0));
    SmallVector<OpFoldResult> sizes =
        getMixedValues(llvm::map_to_vector(kernel.loops, staticOrDynamic), dynamicLoops, builder);
    offsets.back() = builder.getIndexAttr(piece.first);
    sizes.back() = builder.getIndexAttr(*piece.columns.asConstant());
    return memref::SubViewOp::create(builder, output, offsets, sizes,
                                     SmallVector<OpFoldResult>(rank, builder.getIndexAttr(1)))
        .getResult();
  }

  void writeStores(const Kernel::Piece &piece, ArrayRef<Value> outputs, bool isPerRow) {
    SmallVector<size_t> nodes;
    SmallVector<Value> targets;
    for (auto [store, output] : llvm::zip_equal(piece.stores, outputs)) {
      if (store.isPerRow == isPerRow) {
        nodes.push_back(store.node);
        targets.push_back(kernel.pieces.size() > 1 ? columnsOf(output, piece) : output);
      }
    }
    if (!nodes.empty())
      writeGeneric(nodes, targets, rank - (isPerRow ? 1 : 0), /*reduces=*/false,
                   [](SmallVector<Value> elements, ValueRange /*old*/) { return elements; });
  }

  /// Its first few operators, for the profile, and a digest.
  StringAttr nameAfterContents() {
    constexpr size_t kNamedOperators = 5;
    llvm::SetVector<StringRef> names;
    for (Value tensor : kernel.computed)
      names.insert(tensor.getDefiningOp<compute::CallOp>().getCallee().split('.').second.split('.').first.ltrim('_'));
    std::string text;
    llvm::raw_string_ostream stream(text);
    function->print(stream, OpPrintingFlags().assumeVerified().useLocalScope().enableDebugInfo(false));
    return builder.getStringAttr("fused_" + llvm::join(names.getArrayRef().take_front(kNamedOperators), "_") + "_" +
                                 llvm::utohexstr(llvm::xxh3_64bits(text), /*LowerCase=*/true, /*Width=*/16));
  }

  OpBuilder &caller;
  ImplicitLocOpBuilder builder;
  const Kernel &kernel;
  size_t rank;
  OwningOpRef<func::FuncOp> function;
  /// By node, for loads and reductions.
  std::vector<Operand> memrefs;
  DenseSet<size_t> visited;
  SmallVector<Value> dynamicLoops;
  /// What the call passes: the dynamic sizes of loops, then the dynamic strides of each memref.
  SmallVector<Attribute> numbers;
  SmallVector<Value> inputs;
};

} // namespace

compute::CallOp writeKernel(OpBuilder &builder, Kernel kernel, SymbolTable &kernels) {
  mergeLoops(kernel);
  return Writer(builder, kernel).write(kernels);
}

} // namespace fsdpc
