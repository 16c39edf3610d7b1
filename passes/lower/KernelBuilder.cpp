#include "passes/lower/KernelBuilder.h"

#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/MemRef/IR/MemRef.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "passes/Passes.h"

using namespace mlir;

namespace fsdpc {

KernelBuilder::KernelBuilder(func::FuncOp kernel, unsigned indexBits, arith::IntegerOverflowFlags indexFlags)
    : ImplicitLocOpBuilder(kernel.getLoc(), kernel), kernel(kernel), pointer(LLVM::LLVMPointerType::get(getContext())),
      indexBits(indexBits), indexFlags(indexFlags) {}

LLVM::LLVMFuncOp KernelBuilder::beginFunction(ArrayRef<Type> arguments, Type result) {
  auto function = LLVM::LLVMFuncOp::create(
      *this, kernel.getName(),
      LLVM::LLVMFunctionType::get(result ? result : LLVM::LLVMVoidType::get(getContext()), arguments));
  setInsertionPointToStart(function.addEntryBlock(*this));
  return function;
}

void KernelBuilder::bind(function_ref<Value()> nextNumber, function_ref<Value()> nextTensor) {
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

void KernelBuilder::computeUniforms(Value scale, Value numbers, function_ref<Value(Operation &)> evaluate) {
  uniforms[kernel.getArgument(0)] = scale;
  for (auto [number, argument] : llvm::enumerate(kernel.getArguments().drop_front()))
    if (argument.getType().isF64())
      uniforms[argument] = LLVM::LoadOp::create(*this, getF64Type(), advance(numbers, getF64Type(), integer(number)));
  for (Operation &op : kernel.front()) {
    if (isa<arith::ArithDialect, math::MathDialect>(op.getDialect())) {
      const Value result = evaluate(op);
      uniforms[op.getResult(0)] = result;
    }
  }
}

Value KernelBuilder::loop(Value begin, Value end, Value step, Value carried, function_ref<Value(Value, Value)> body) {
  auto op = scf::ForOp::create(*this, begin, end, step, carried ? ValueRange(carried) : ValueRange());
  const InsertionGuard guard(*this);
  setInsertionPointToStart(op.getBody());
  const Value next = body(op.getInductionVar(), carried ? op.getRegionIterArg(0) : Value());
  if (!carried)
    return nullptr;
  scf::YieldOp::create(*this, next);
  return op.getResult(0);
}

SmallVector<Value> KernelBuilder::countersAt(Value number, ArrayRef<Value> sizes) {
  SmallVector<Value> counters(sizes.size());
  for (size_t loop = counters.size(); loop-- > 0;) {
    counters[loop] = loop == 0 ? number : remainder(number, sizes[loop]);
    number = divide(number, sizes[loop]);
  }
  return counters;
}

Value KernelBuilder::columnsOf(GenericOp op) {
  if (isPerRow(op))
    return integer(1);
  const int64_t size = op.getStaticLoopRanges().back();
  return ShapedType::isDynamic(size) ? loops.back() : integer(size);
}

Value KernelBuilder::identityOf(GenericOp op) {
  const Type dtype = getElementTypeOrSelf(op.getOutputs().back());
  return arith::ConstantOp::create(*this, getFloatAttr(dtype, takesMaximum(op) ? -HUGE_VAL : 0));
}

Value KernelBuilder::advance(Value address, Type dtype, Value elements) {
  return LLVM::GEPOp::create(*this, pointer, getIntegerType(8 * bytesOf(dtype)), address, ValueRange(elements));
}

Value KernelBuilder::addressAt(GenericOp op, OpOperand &operand, ArrayRef<Value> counters) {
  const Memory &memory = memories.at(operand.get());
  Value offset = integer(0);
  for (auto [index, stride] : llvm::zip_equal(op.getMatchingIndexingMap(&operand).getResults(), memory.strides))
    for (auto [loop, counter] : llvm::enumerate(counters))
      if (index.isFunctionOfDim(loop))
        offset = add(offset, multiply(counter, stride));
  return advance(memory.start, dtypeOf(operand), offset);
}

} // namespace fsdpc
