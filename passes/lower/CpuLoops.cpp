// A kernel's loops for the CPU, over vectors along each row.

#include "mlir/Dialect/Vector/IR/VectorOps.h"
#include "passes/Passes.h"
#include "passes/lower/CpuNarrowFloats.h"
#include "passes/lower/KernelBuilder.h"
#include "passes/lower/KernelLoops.h"

using namespace mlir;

namespace fsdpc {
namespace {

/// On every processor, so that all sum a row in the same runs. LLVM splits what is too wide.
constexpr int64_t kLanes = 16;

/// Emits the body of a `linalg.generic` for one point, or for `lanes` of them along a row.
///
/// A bf16 or an f16 is an i16 here: LLVM would convert one at a time, by calling a library.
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
    /// The uniforms that the op's body uses.
    DenseMap<Value, Value> captured;
  };

  Row enter(linalg::GenericOp op, ArrayRef<Value> counters, int64_t lanes) {
    Row row{op, lanes, {}, {}, DenseMap<Value, Value>()};
    for (Operation &scalar : *op.getBody())
      for (const Value operand : scalar.getOperands())
        if (uniforms.contains(operand) && !row.captured.contains(operand))
          row.captured[operand] = splat(uniforms.at(operand), lanes);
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

  /// Stores the op's elements at a column. If the op reduces, this returns `total` with them.
  Value visit(const Row &row, Value column, Value total) {
    linalg::GenericOp op = row.op;
    const auto addressOf = [&](OpOperand &operand) {
      const Value start = row.starts[operand.getOperandNumber()];
      return followsColumns(op, operand)
                 ? advance(start, dtypeOf(operand), multiply(column, memories.at(operand.get()).strides.back()))
                 : start;
    };
    DenseMap<Value, Value> values = row.captured;
    for (auto [operand, element, argument] :
         llvm::zip_equal(op->getOpOperands(), row.elements, op.getBody()->getArguments()))
      values[argument] = !op.isDpsInput(&operand) ? total
                         : element                ? element
                                                  : load(addressOf(operand), dtypeOf(operand), row.lanes);
    for (Operation &scalar : op.getBody()->without_terminator()) {
      const Value result = evaluate(scalar, values, row.lanes);
      values[scalar.getResult(0)] = result;
    }
    for (auto [output, value] : llvm::zip_equal(op.getDpsInitsMutable(), op.getBody()->back().getOperands())) {
      if (memories.contains(output.get()))
        store(values.at(value), addressOf(output), dtypeOf(output), row.lanes);
      else
        total = values.at(value);
    }
    return total;
  }

  Value evaluate(Operation &scalar, const DenseMap<Value, Value> &values, int64_t lanes) {
    if (isa<arith::ConstantOp>(scalar))
      return splat(clone(scalar)->getResult(0), lanes);
    const auto operands = llvm::map_to_vector(scalar.getOperands(), [&](Value each) { return values.at(each); });
    const Type source = scalar.getOperand(0).getType();
    const Type dtype = scalar.getResult(0).getType();
    if (isa<arith::ExtFOp>(scalar) && isNarrow(source))
      return emitWidening(*this, operands[0], source);
    if (isa<arith::TruncFOp>(scalar) && isNarrow(dtype))
      return emitNarrowing(*this, operands[0], dtype);
    Operation *copy = clone(scalar);
    copy->setOperands(operands);
    copy->getResult(0).setType(typeFor(dtype, lanes));
    return copy->getResult(0);
  }

  Value splat(Value scalar, int64_t lanes) {
    return lanes == 1 ? scalar : vector::BroadcastOp::create(*this, typeFor(scalar.getType(), lanes), scalar);
  }

private:
  static bool isNarrow(Type dtype) { return dtype.isBF16() || dtype.isF16(); }

  Type typeFor(Type dtype, int64_t lanes) {
    const Type element = isNarrow(dtype) ? getI16Type() : dtype;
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
    b.totals[op.getOutputs().back()] = total;
}

/// Each call of the result loads the list's next entry.
auto listReader(Elements &b, Value list, Type type) {
  return [&b, list, type, next = 0]() mutable -> Value {
    return LLVM::LoadOp::create(b, type, LLVM::GEPOp::create(b, b.pointer, type, list, ArrayRef<LLVM::GEPArg>{next++}));
  };
}

} // namespace

LogicalResult buildCpuUpdate(Operation *kernel) {
  Elements b(cast<func::FuncOp>(kernel));
  const Type f64 = b.getF64Type();
  auto function = b.beginFunction({b.pointer, b.pointer, f64, b.getI64Type()}, f64);
  function.setVisibility_(LLVM::Visibility::Hidden);
  const Value count = function.getArgument(3);
  b.bind([&] { return count; }, listReader(b, function.getArgument(0), b.pointer));
  b.computeUniforms(function.getArgument(2), function.getArgument(1),
                    [&](Operation &scalar) { return b.evaluate(scalar, b.uniforms, 1); });
  linalg::GenericOp op = *b.kernel.getOps<linalg::GenericOp>().begin();
  walkColumnsOnCpu(b, op, {}, b.integer(0), count);
  const Value squares = b.totals.at(op.getOutputs().back());
  LLVM::ReturnOp::create(b, squares.getType() == f64 ? squares : arith::ExtFOp::create(b, f64, squares));
  return success();
}

LogicalResult buildCpuLoops(Operation *kernel) {
  if (kernel->hasAttr(kTilingAttribute))
    return kernel->emitOpError("is a kernel for CUDA");
  Elements b(cast<func::FuncOp>(kernel));
  auto function = b.beginFunction({b.pointer, b.pointer, b.getI64Type(), b.getI64Type()});
  function.setVisibility_(LLVM::Visibility::Hidden);
  b.bind(listReader(b, function.getArgument(1), b.getI64Type()), listReader(b, function.getArgument(0), b.pointer));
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
