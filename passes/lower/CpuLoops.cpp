// A kernel's loops for the CPU, over vectors along each row.

#include "mlir/Dialect/Vector/IR/VectorOps.h"
#include "passes/Passes.h"
#include "passes/lower/KernelBuilder.h"
#include "passes/lower/KernelLoops.h"

using namespace mlir;

namespace fsdpc {
namespace {

/// On every processor, so that all sum a row in the same runs. LLVM splits what is too wide.
constexpr int64_t kLanes = 16;

/// Emits the body of a `linalg.generic` for one point, or for `lanes` of them along a row.
///
/// A bf16 is an i16 here: LLVM would convert one at a time, by calling a library.
class Elements : public KernelBuilder {
public:
  explicit Elements(func::FuncOp kernel) : KernelBuilder(kernel, 64) {}

  bool hasContiguousRows(linalg::GenericOp op) const {
    return op.getNumLoops() == loops.size() && llvm::all_of(op->getOpOperands(), [&](OpOperand &operand) {
             return !followsColumns(op, operand) || hasUnitStride(operand);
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
      if (memories.contains(operand.get())) {
        start = addressAt(op, operand, counters);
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
    if (reducesRows(op))
      return values.at(yielded[0]);
    for (auto [output, value] : llvm::zip_equal(op.getDpsInitsMutable(), yielded))
      store(values.at(value), addressOf(output), dtypeOf(output), row.lanes);
    return nullptr;
  }

  Value splat(Value scalar, int64_t lanes) {
    return lanes == 1 ? scalar : vector::BroadcastOp::create(*this, typeFor(scalar.getType(), lanes), scalar);
  }

private:
  Type typeFor(Type dtype, int64_t lanes) {
    const Type element = dtype.isBF16() ? getI16Type() : dtype;
    return lanes == 1 ? element : VectorType::get({lanes}, element);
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
};

void walkColumnsOnCpu(Elements &b, linalg::GenericOp op, ArrayRef<Value> counters, Value begin, Value end) {
  Value total = Elements::reducesRows(op) ? b.identityOf(op) : Value();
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

} // namespace

LogicalResult buildCpuLoops(Operation *kernel) {
  if (kernel->hasAttr(kTilingAttribute))
    return kernel->emitOpError("is a kernel for CUDA");
  Elements b(cast<func::FuncOp>(kernel));
  auto function = b.beginFunction({b.pointer, b.pointer, b.getI64Type(), b.getI64Type()});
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
  return success();
}

} // namespace fsdpc
