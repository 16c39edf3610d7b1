#include "passes/lower/KernelBuilder.h"

#include "mlir/Dialect/MemRef/IR/MemRef.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "passes/Passes.h"

using namespace mlir;

namespace fsdpc {

KernelBuilder::KernelBuilder(func::FuncOp kernel, unsigned indexBits, arith::IntegerOverflowFlags indexFlags)
    : ImplicitLocOpBuilder(kernel.getLoc(), kernel), kernel(kernel), pointer(LLVM::LLVMPointerType::get(getContext())),
      indexBits(indexBits), indexFlags(indexFlags) {}

LLVM::LLVMFuncOp KernelBuilder::beginFunction(ArrayRef<Type> arguments) {
  auto function = LLVM::LLVMFuncOp::create(
      *this, kernel.getName(), LLVM::LLVMFunctionType::get(LLVM::LLVMVoidType::get(getContext()), arguments));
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
  return arith::ConstantOp::create(*this, getF32FloatAttr(takesMaximum(op) ? -HUGE_VALF : 0));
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
