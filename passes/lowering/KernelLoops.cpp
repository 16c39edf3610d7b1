#include "passes/lowering/KernelLoops.h"

#include "fsdpc/program_abi.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/Dialect/LLVMIR/NVVMDialect.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/Dialect/MemRef/IR/MemRef.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"
#include "passes/Passes.h"

using namespace mlir;

namespace fsdpc {
namespace {

/// On every processor, so that all sum a row in the same runs. LLVM splits what is too wide.
constexpr int64_t kLanes = 16;
constexpr int64_t kWarpThreads = 32;

/// Emits the body of a `linalg.generic` for one point, or for `lanes` of them along a row.
///
/// A bf16 is an i16 here: LLVM would convert one at a time, by calling a library.
class Elements : public ImplicitLocOpBuilder {
public:
  explicit Elements(func::FuncOp kernel)
      : ImplicitLocOpBuilder(kernel.getLoc(), kernel), kernel(kernel),
        pointer(LLVM::LLVMPointerType::get(getContext())) {}

  /// Calls `nextNumber` for each of the kernel's numbers, and `nextTensor` for each address.
  void bind(function_ref<Value()> nextNumber, function_ref<Value()> nextTensor) {
    const auto read = [&](int64_t size) { return ShapedType::isDynamic(size) ? nextNumber() : integer(size); };
    loops = llvm::map_to_vector(kernel->getAttrOfType<DenseI64ArrayAttr>(kLoopsAttribute).asArrayRef(), read);
    for (const Value argument : kernel.getArguments())
      if (auto type = dyn_cast<MemRefType>(argument.getType()))
        memories[argument] = {nextTensor(), llvm::map_to_vector(type.getStridesAndOffset().first, read)};
    for (auto part : kernel.getOps<memref::SubViewOp>()) {
      Memory memory = memories.at(part.getSource());
      memory.start = advance(memory.start, part.getType().getElementType(), integer(part.getStaticOffsets().back()));
      memories[part] = memory;
    }
    rows = integer(1);
    for (const Value size : ArrayRef(loops).drop_back())
      rows = multiply(rows, size);
  }

  Value integer(int64_t value) { return arith::ConstantIntOp::create(*this, value, 64); }
  Value add(Value a, Value b) { return arith::AddIOp::create(*this, a, b); }
  Value multiply(Value a, Value b) { return arith::MulIOp::create(*this, a, b); }
  Value divide(Value a, Value b) { return arith::DivUIOp::create(*this, a, b); }
  Value remainder(Value a, Value b) { return arith::RemUIOp::create(*this, a, b); }

  /// `body` gets the counter and what the last round returned, or `carried`, which may be null.
  Value loop(Value begin, Value end, Value step, Value carried, function_ref<Value(Value, Value)> body) {
    auto op = scf::ForOp::create(*this, begin, end, step, carried ? ValueRange(carried) : ValueRange());
    const InsertionGuard guard(*this);
    setInsertionPointToStart(op.getBody());
    const Value next = body(op.getInductionVar(), carried ? op.getRegionIterArg(0) : Value());
    if (!carried)
      return nullptr;
    scf::YieldOp::create(*this, next);
    return op.getResult(0);
  }

  /// The counters of all loops but the last.
  SmallVector<Value> countersOf(Value row) {
    SmallVector<Value> counters(loops.size() - 1);
    for (size_t number = counters.size(); number-- > 0;) {
      counters[number] = number == 0 ? row : remainder(row, loops[number]);
      row = divide(row, loops[number]);
    }
    return counters;
  }

  Value columnsOf(linalg::GenericOp op) {
    if (op.getNumLoops() < loops.size())
      return integer(1);
    const int64_t size = op.getStaticLoopRanges().back();
    return ShapedType::isDynamic(size) ? loops.back() : integer(size);
  }

  static bool reduces(linalg::GenericOp op) { return op.getNumReductionLoops() > 0; }
  static bool takesMaximum(linalg::GenericOp op) { return isa<arith::MaximumFOp>(op.getBody()->back().getPrevNode()); }
  Value identityOf(linalg::GenericOp op) {
    return arith::ConstantOp::create(*this, getF32FloatAttr(takesMaximum(op) ? -HUGE_VALF : 0));
  }

  bool followsColumns(linalg::GenericOp op, OpOperand &operand) const {
    return op.getMatchingIndexingMap(&operand).isFunctionOfDim(loops.size() - 1);
  }

  bool hasContiguousRows(linalg::GenericOp op) const {
    return op.getNumLoops() == loops.size() && llvm::all_of(op->getOpOperands(), [&](OpOperand &operand) {
             return !followsColumns(op, operand) ||
                    cast<MemRefType>(operand.get().getType()).getStridesAndOffset().first.back() == 1;
           });
  }

  /// One op's view of a row: what is the same all along it, and where the rest starts.
  struct Row {
    linalg::GenericOp op;
    int64_t lanes;
    SmallVector<Value> elements;
    SmallVector<Value> starts;
  };

  Row enter(linalg::GenericOp op, ArrayRef<Value> counters, int64_t lanes) {
    Row row{op, lanes, {}, {}};
    for (OpOperand &operand : op->getOpOperands()) {
      Value &element = row.elements.emplace_back(totals.lookup(operand.get()));
      Value &start = row.starts.emplace_back();
      if (const auto memory = memories.find(operand.get()); memory != memories.end()) {
        Value offset = integer(0);
        for (auto [dim, stride] :
             llvm::zip_equal(op.getMatchingIndexingMap(&operand).getResults(), memory->second.strides))
          if (const unsigned number = cast<AffineDimExpr>(dim).getPosition(); number < counters.size())
            offset = add(offset, multiply(counters[number], stride));
        start = advance(memory->second.start, dtypeOf(operand), offset);
        if (op.isDpsInput(&operand) && !followsColumns(op, operand))
          element = load(start, dtypeOf(operand), 1);
      }
      element = element ? splat(element, lanes) : element;
    }
    return row;
  }

  /// Stores the op's elements at a column or, if it reduces, returns `total` with them.
  Value visit(const Row &row, Value column, Value total) {
    linalg::GenericOp op = row.op;
    const auto addressOf = [&](OpOperand &operand) {
      const Value start = row.starts[operand.getOperandNumber()];
      return followsColumns(op, operand)
                 ? advance(start, dtypeOf(operand), multiply(column, memories.at(operand.get()).strides.back()))
                 : start;
    };
    DenseMap<Value, Value> values;
    for (auto [operand, element, argument] :
         llvm::zip_equal(op->getOpOperands(), row.elements, op.getBody()->getArguments()))
      values[argument] = !op.isDpsInput(&operand) ? total
                         : element                ? element
                                                  : load(addressOf(operand), dtypeOf(operand), row.lanes);
    for (Operation &scalar : op.getBody()->without_terminator())
      values[scalar.getResult(0)] = widen(
          scalar, llvm::map_to_vector(scalar.getOperands(), [&](Value each) { return values.at(each); }), row.lanes);
    const ValueRange yielded = op.getBody()->back().getOperands();
    if (reduces(op))
      return values.at(yielded[0]);
    for (auto [output, value] : llvm::zip_equal(op.getDpsInitsMutable(), yielded))
      store(values.at(value), addressOf(output), dtypeOf(output), row.lanes);
    return nullptr;
  }

  Value splat(Value scalar, int64_t lanes) {
    return lanes == 1 ? scalar : vector::BroadcastOp::create(*this, typeFor(scalar.getType(), lanes), scalar);
  }

  func::FuncOp kernel;
  Type pointer;
  SmallVector<Value> loops;
  Value rows;
  /// The present row's element of each memref that a reduction has written.
  DenseMap<Value, Value> totals;

private:
  struct Memory {
    Value start;
    SmallVector<Value> strides;
  };

  static Type dtypeOf(OpOperand &operand) { return cast<MemRefType>(operand.get().getType()).getElementType(); }
  Type storedType(Type dtype) { return dtype.isInteger(1) ? getI8Type() : dtype; }
  Type typeFor(Type dtype, int64_t lanes) {
    const Type element = dtype.isBF16() ? getI16Type() : dtype;
    return lanes == 1 ? element : VectorType::get({lanes}, element);
  }
  unsigned bytesOf(Type dtype) { return storedType(dtype).getIntOrFloatBitWidth() / 8; }

  Value advance(Value address, Type dtype, Value elements) {
    return LLVM::GEPOp::create(*this, pointer, typeFor(storedType(dtype), 1), address, ValueRange(elements));
  }

  Value load(Value address, Type dtype, int64_t lanes) {
    const Value stored = LLVM::LoadOp::create(*this, typeFor(storedType(dtype), lanes), address, bytesOf(dtype));
    if (!dtype.isInteger(1))
      return stored;
    return arith::CmpIOp::create(*this, arith::CmpIPredicate::ne, stored,
                                 splat(arith::ConstantIntOp::create(*this, 0, 8), lanes));
  }

  void store(Value value, Value address, Type dtype, int64_t lanes) {
    if (dtype.isInteger(1))
      value = arith::ExtUIOp::create(*this, typeFor(getI8Type(), lanes), value);
    LLVM::StoreOp::create(*this, value, address, bytesOf(dtype));
  }

  Value widen(Operation &scalar, ArrayRef<Value> operands, int64_t lanes) {
    const Type type = typeFor(scalar.getResult(0).getType(), lanes);
    const Type words = typeFor(getI32Type(), lanes);
    const auto word = [&](int64_t value) { return splat(arith::ConstantIntOp::create(*this, value, 32), lanes); };
    if (isa<arith::ConstantOp>(scalar))
      return splat(clone(scalar)->getResult(0), lanes);
    if (isa<arith::ExtFOp>(scalar) && scalar.getOperand(0).getType().isBF16())
      return arith::BitcastOp::create(
          *this, type, arith::ShLIOp::create(*this, arith::ExtUIOp::create(*this, words, operands[0]), word(16)));
    if (isa<arith::TruncFOp>(scalar) && scalar.getResult(0).getType().isBF16()) {
      // To the nearest, and a tie to the even one. The carry would turn some NaNs into other things.
      const Value bits = arith::BitcastOp::create(*this, words, operands[0]);
      const Value isOdd = arith::AndIOp::create(*this, arith::ShRUIOp::create(*this, bits, word(16)), word(1));
      const Value rounded = arith::ShRUIOp::create(*this, add(bits, add(isOdd, word(0x7FFF))), word(16));
      const Value isNan = arith::CmpFOp::create(*this, arith::CmpFPredicate::UNO, operands[0], operands[0]);
      return arith::TruncIOp::create(*this, type, arith::SelectOp::create(*this, isNan, word(0x7FC0), rounded));
    }
    Operation *copy = clone(scalar);
    copy->setOperands(operands);
    copy->getResult(0).setType(type);
    return copy->getResult(0);
  }

  DenseMap<Value, Memory> memories;
};

LLVM::LLVMFuncOp beginFunction(Elements &b, ArrayRef<Type> arguments) {
  auto function = LLVM::LLVMFuncOp::create(
      b, b.kernel.getName(), LLVM::LLVMFunctionType::get(LLVM::LLVMVoidType::get(b.getContext()), arguments));
  b.setInsertionPointToStart(function.addEntryBlock(b));
  return function;
}

void walkColumnsOnCpu(Elements &b, linalg::GenericOp op, ArrayRef<Value> counters, Value begin, Value end) {
  Value total = Elements::reduces(op) ? b.identityOf(op) : Value();
  if (b.hasContiguousRows(op)) {
    const Value lanes = b.integer(kLanes);
    const Value stop = b.multiply(b.divide(end, lanes), lanes);
    const Elements::Row row = b.enter(op, counters, kLanes);
    total = b.loop(begin, stop, lanes, total ? b.splat(total, kLanes) : total,
                   [&](Value column, Value soFar) { return b.visit(row, column, soFar); });
    if (total)
      total = vector::ReductionOp::create(
          b, Elements::takesMaximum(op) ? vector::CombiningKind::MAXIMUMF : vector::CombiningKind::ADD, total,
          arith::FastMathFlags::reassoc);
    begin = arith::MaxSIOp::create(b, begin, stop);
  }
  const Elements::Row row = b.enter(op, counters, 1);
  total =
      b.loop(begin, end, b.integer(1), total, [&](Value column, Value soFar) { return b.visit(row, column, soFar); });
  if (total)
    b.totals[op.getDpsInits()[0]] = total;
}

/// Every thread of the block gets the result.
Value reduceOverBlock(Elements &b, linalg::GenericOp op, Value own, Value thread, Value shared) {
  const auto word = [&](int64_t value) -> Value { return arith::ConstantIntOp::create(b, value, 32); };
  const auto combine = [&](Value x, Value y) -> Value {
    return Elements::takesMaximum(op) ? Value(arith::MaximumFOp::create(b, x, y)) : arith::AddFOp::create(b, x, y);
  };
  const auto slotOf = [&](Value warp) {
    return LLVM::GEPOp::create(b, shared.getType(), b.getF32Type(), shared, ValueRange(warp));
  };
  for (int64_t distance = kWarpThreads / 2; distance > 0; distance /= 2)
    own = combine(own, NVVM::ShflOp::create(b, b.getF32Type(), word(-1), own, word(distance), word(kWarpThreads - 1),
                                            NVVM::ShflKind::bfly, nullptr));
  // All threads of a warp now hold, and write, the same number.
  LLVM::StoreOp::create(b, own, slotOf(b.divide(thread, b.integer(kWarpThreads))));
  NVVM::Barrier0Op::create(b);
  Value total = b.identityOf(op);
  for (int64_t warp = 0; warp < FSDPC_BLOCK_THREADS / kWarpThreads; ++warp)
    total = combine(total, LLVM::LoadOp::create(b, b.getF32Type(), slotOf(b.integer(warp))));
  NVVM::Barrier0Op::create(b);
  return total;
}

struct Grid {
  Value thread;
  Value block;
  Value blocks;
};

void walkRowsOnGpu(Elements &b, const Grid &grid) {
  constexpr unsigned kSharedMemory = 3;
  ImplicitLocOpBuilder outside(b.getLoc(), b.kernel);
  auto slots = LLVM::GlobalOp::create(
      outside, LLVM::LLVMArrayType::get(b.getF32Type(), FSDPC_BLOCK_THREADS / kWarpThreads), /*isConstant=*/false,
      LLVM::Linkage::Internal, (b.kernel.getName() + "_warps").str(), Attribute(), sizeof(float), kSharedMemory);
  const Value shared = LLVM::AddressOfOp::create(b, slots);
  b.loop(grid.block, b.rows, grid.blocks, nullptr, [&](Value number, Value /*none*/) {
    const SmallVector<Value> counters = b.countersOf(number);
    for (auto op : b.kernel.getOps<linalg::GenericOp>()) {
      const Elements::Row row = b.enter(op, counters, 1);
      const Value own = b.loop(grid.thread, b.columnsOf(op), b.integer(FSDPC_BLOCK_THREADS),
                               Elements::reduces(op) ? b.identityOf(op) : Value(),
                               [&](Value column, Value soFar) { return b.visit(row, column, soFar); });
      if (own)
        b.totals[op.getDpsInits()[0]] = reduceOverBlock(b, op, own, grid.thread, shared);
    }
    return Value();
  });
}

// A thread takes several elements at once, so that enough loads are in flight. Past the end it repeats the last.
void walkElementsOnGpu(Elements &b, const Grid &grid) {
  const Value perBlock = b.integer(int64_t{FSDPC_BLOCK_THREADS} * FSDPC_THREAD_ELEMENTS);
  for (auto op : b.kernel.getOps<linalg::GenericOp>()) {
    const Value columns = b.columnsOf(op);
    const Value count = b.multiply(b.rows, columns);
    b.loop(b.add(b.multiply(grid.block, perBlock), grid.thread), count, b.multiply(grid.blocks, perBlock), nullptr,
           [&](Value first, Value /*none*/) {
             for (int64_t turn = 0; turn < FSDPC_THREAD_ELEMENTS; ++turn) {
               const Value index = arith::MinSIOp::create(b, b.add(first, b.integer(turn * FSDPC_BLOCK_THREADS)),
                                                          b.add(count, b.integer(-1)));
               b.visit(b.enter(op, b.countersOf(b.divide(index, columns)), 1),
                       b.loops.size() == 1 ? index : b.remainder(index, columns), nullptr);
             }
             return Value();
           });
  }
}

} // namespace

void buildCpuLoops(Operation *kernel) {
  Elements b(cast<func::FuncOp>(kernel));
  auto function = beginFunction(b, {b.pointer, b.pointer, b.getI64Type(), b.getI64Type()});
  function.setVisibility_(LLVM::Visibility::Hidden);
  const auto reader = [&](unsigned argument, Type type) {
    return [&b, list = function.getArgument(argument), type, next = 0]() mutable -> Value {
      return LLVM::LoadOp::create(b, type,
                                  LLVM::GEPOp::create(b, b.pointer, type, list, ArrayRef<LLVM::GEPArg>{next++}));
    };
  };
  b.bind(reader(1, b.getI64Type()), reader(0, b.pointer));
  const Value part = function.getArgument(2);
  const Value nextPart = b.add(part, b.integer(1));
  const auto shareOf = [&](Value count, Value number) {
    return b.divide(b.multiply(count, number), function.getArgument(3));
  };
  if (b.loops.size() == 1) {
    for (auto op : b.kernel.getOps<linalg::GenericOp>()) {
      const Value columns = b.columnsOf(op);
      const Value vectors = b.divide(b.add(columns, b.integer(kLanes - 1)), b.integer(kLanes));
      const auto startOf = [&](Value number) { return b.multiply(shareOf(vectors, number), b.integer(kLanes)); };
      walkColumnsOnCpu(b, op, {}, startOf(part), arith::MinSIOp::create(b, startOf(nextPart), columns));
    }
  } else {
    b.loop(shareOf(b.rows, part), shareOf(b.rows, nextPart), b.integer(1), nullptr, [&](Value row, Value /*none*/) {
      const SmallVector<Value> counters = b.countersOf(row);
      for (auto op : b.kernel.getOps<linalg::GenericOp>())
        walkColumnsOnCpu(b, op, counters, b.integer(0), b.columnsOf(op));
      return Value();
    });
  }
  LLVM::ReturnOp::create(b, ValueRange());
}

void buildGpuLoops(Operation *kernel) {
  Elements b(cast<func::FuncOp>(kernel));
  unsigned numbers = 0;
  unsigned tensors = 0;
  for (const Type type : b.kernel.getArgumentTypes()) {
    auto memref = dyn_cast<MemRefType>(type);
    numbers += memref ? llvm::count(memref.getStridesAndOffset().first, ShapedType::kDynamic) : 1;
    tensors += memref ? 1 : 0;
  }
  SmallVector<Type> arguments(numbers, b.getI64Type());
  arguments.append(tensors, b.pointer);
  auto function = beginFunction(b, arguments);
  function->setAttr(NVVM::NVVMDialect::getKernelFuncAttrName(), b.getUnitAttr());
  function->setAttr(NVVM::NVVMDialect::getMaxntidAttrName(), b.getDenseI32ArrayAttr({FSDPC_BLOCK_THREADS, 1, 1}));
  // No result overlaps anything else.
  for (unsigned number = numbers; number < numbers + tensors; ++number)
    function.setArgAttr(number, LLVM::LLVMDialect::getNoAliasAttrName(), b.getUnitAttr());
  b.bind([&, next = 0U]() mutable -> Value { return function.getArgument(next++); },
         [&, next = numbers]() mutable -> Value { return function.getArgument(next++); });

  const auto widened = [&](Value word) -> Value { return arith::ExtUIOp::create(b, b.getI64Type(), word); };
  const Grid grid = {widened(NVVM::ThreadIdXOp::create(b, b.getI32Type())),
                     widened(NVVM::BlockIdXOp::create(b, b.getI32Type())),
                     widened(NVVM::GridDimXOp::create(b, b.getI32Type()))};
  (llvm::any_of(b.kernel.getOps<linalg::GenericOp>(), Elements::reduces) ? walkRowsOnGpu : walkElementsOnGpu)(b, grid);
  LLVM::ReturnOp::create(b, ValueRange());
}

} // namespace fsdpc
