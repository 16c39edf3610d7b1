#include "passes/lower/GpuElements.h"

#include "mlir/Dialect/LLVMIR/NVVMDialect.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"
#include "mlir/IR/Matchers.h"
#include "passes/Passes.h"
#include "passes/kernels/Tiling.h"
#include "passes/lower/GpuMath.h"

using namespace mlir;

namespace fsdpc {
namespace {

bool isVector(Value value) { return isa<VectorType>(value.getType()); }
Type withLanes(Type dtype, int64_t lanes) { return lanes == 1 ? dtype : VectorType::get({lanes}, dtype); }

} // namespace

Value GpuElements::splat(Value value, int64_t lanes) {
  return lanes == 1 || isVector(value) ? value
                                       : vector::BroadcastOp::create(*this, withLanes(value.getType(), lanes), value);
}

void GpuElements::when(Value condition, function_ref<void()> body) {
  const InsertionGuard guard(*this);
  if (condition)
    setInsertionPointToStart(scf::IfOp::create(*this, condition).thenBlock());
  body();
}

void GpuElements::markAsKernel(LLVM::LLVMFuncOp function, int64_t threads) {
  function->setAttr(NVVM::NVVMDialect::getKernelFuncAttrName(), getUnitAttr());
  function->setAttr(NVVM::NVVMDialect::getMaxntidAttrName(),
                    getDenseI32ArrayAttr({static_cast<int32_t>(threads), 1, 1}));
}

Value GpuElements::shareAmongWarps(Value own, Value thread, int64_t warps, const Twine &name) {
  constexpr unsigned kSharedMemory = 3;
  ImplicitLocOpBuilder outside(getLoc(), kernel);
  auto memory = LLVM::GlobalOp::create(outside, LLVM::LLVMArrayType::get(own.getType(), warps), /*isConstant=*/false,
                                       LLVM::Linkage::Internal, (kernel.getName() + "_" + name).str(), Attribute(),
                                       kVectorBytes, kSharedMemory);
  const Value slots = LLVM::AddressOfOp::create(*this, memory);
  const Value warp = divide(thread, integer(kWarpThreads));
  LLVM::StoreOp::create(*this, own,
                        LLVM::GEPOp::create(*this, slots.getType(), own.getType(), slots, ValueRange(warp)));
  NVVM::Barrier0Op::create(*this);
  return slots;
}

Value GpuElements::loadSlot(Value slots, Type dtype, int64_t warp) {
  return LLVM::LoadOp::create(*this, dtype,
                              LLVM::GEPOp::create(*this, slots.getType(), dtype, slots, ValueRange(integer(warp))));
}

// LLVM splits an access that is wider than its alignment, or than the GPU's widest.
unsigned GpuElements::alignmentOf(OpOperand &operand, int64_t lanes) {
  auto argument = dyn_cast<BlockArgument>(operand.get());
  auto known = argument ? kernel.getArgAttrOfType<IntegerAttr>(argument.getArgNumber(), kAlignmentAttribute) : nullptr;
  return std::min<int64_t>(known ? known.getInt() : kVectorBytes, lanes * bytesOf(dtypeOf(operand)));
}

void GpuElements::load(Tile &tile) {
  for (OpOperand *input : tile.op.getDpsInputOperands()) {
    if (!memories.contains(input->get()))
      continue;
    const Type stored = storedType(dtypeOf(*input));
    const int64_t lanes = followsColumns(tile.op, *input) ? tile.lanes : 1;
    const Value address = addressAt(tile.op, *input, tile.counters);
    Value value;
    if (lanes == 1 || hasUnitStride(*input)) {
      value = LLVM::LoadOp::create(*this, withLanes(stored, lanes), address, alignmentOf(*input, lanes));
    } else {
      const auto elements = llvm::map_to_vector(llvm::seq(lanes), [&](int64_t lane) -> Value {
        const Value offset = multiply(integer(lane), memories.at(input->get()).strides.back());
        return LLVM::LoadOp::create(*this, stored, advance(address, stored, offset), bytesOf(stored));
      });
      value = vector::FromElementsOp::create(*this, withLanes(stored, lanes), elements);
    }
    if (stored != dtypeOf(*input))
      value = arith::CmpIOp::create(*this, arith::CmpIPredicate::ne, value,
                                    splat(arith::ConstantIntOp::create(*this, 0, 8), lanes));
    tile.inputs[tile.op.getMatchingBlockArgument(input)] = value;
  }
}

void GpuElements::store(const Tile &tile, OpOperand &output, Value value) {
  value = splat(value, tile.lanes);
  if (dtypeOf(output).isInteger(1))
    value = arith::ExtUIOp::create(*this, withLanes(getI8Type(), tile.lanes), value);
  LLVM::StoreOp::create(*this, value, addressAt(tile.op, output, tile.counters), alignmentOf(output, tile.lanes));
}

void GpuElements::storeResults(const Tile &tile) {
  GenericOp op = tile.op;
  when(tile.exists, [&] {
    const Values values = evaluate(tile);
    for (auto [output, result] : llvm::zip_equal(op.getDpsInitsMutable(), op.getBody()->back().getOperands()))
      if (memories.contains(output.get()))
        store(tile, output, values.at(result));
  });
}

Value GpuElements::combine(GenericOp reduction, Value a, Value b) {
  return takesMaximum(reduction) ? Value(arith::MaximumFOp::create(*this, a, b)) : arith::AddFOp::create(*this, a, b);
}

// A sum has an order of its own anyway, so it may also take an f32 product unrounded.
Value GpuElements::accumulate(GenericOp op, const Values &values, Value sum, function_ref<Value(Value)> select) {
  const Value element = op.getBody()->back().getPrevNode()->getOperand(1);
  auto product = element.getDefiningOp<arith::MulFOp>();
  if (product && !takesMaximum(op))
    return LLVM::FMAOp::create(*this, select(values.at(product.getLhs())), select(values.at(product.getRhs())), sum);
  return combine(op, sum, select(values.at(element)));
}

Value GpuElements::addToRow(const Tile &tile, Value total) {
  const Values values = evaluate(tile);
  Value next = total;
  for (int64_t lane = 0; lane < tile.lanes; ++lane)
    next = accumulate(tile.op, values, next, [&](Value value) -> Value {
      return isVector(value) ? vector::ExtractOp::create(*this, value, lane) : value;
    });
  return tile.exists ? arith::SelectOp::create(*this, tile.exists, next, total) : next;
}

Value GpuElements::addToColumns(const Tile &tile, Value sums) {
  return accumulate(tile.op, evaluate(tile), sums, [&](Value value) { return splat(value, tile.lanes); });
}

GpuElements::Values GpuElements::evaluate(const Tile &tile) {
  GenericOp op = tile.op;
  Values values = tile.inputs;
  values.insert(uniforms.begin(), uniforms.end());
  for (OpOperand *input : op.getDpsInputOperands())
    if (const Value total = totals.lookup(input->get()))
      values[op.getMatchingBlockArgument(input)] = total;
  for (Operation &scalar : llvm::drop_end(*op.getBody(), op.getNumReductionLoops() > 0 ? 2 : 1))
    values[scalar.getResult(0)] = evaluate(scalar, values, tile.lanes);
  return values;
}

Value GpuElements::evaluate(Operation &scalar, const Values &values, int64_t lanes) {
  const Type dtype = scalar.getResult(0).getType();
  const auto operands = llvm::map_to_vector(scalar.getOperands(), [&](Value each) { return values.at(each); });
  if (isa<arith::ExtFOp>(scalar) && scalar.getOperand(0).getType().isBF16() && isVector(operands[0]))
    return widenBf16(operands[0]);
  if (Operation *exact =
          isa<arith::TruncFOp>(scalar) && dtype.isBF16() ? scalar.getOperand(0).getDefiningOp() : nullptr)
    if (const Value narrow = computeInBf16(*exact, values, lanes))
      return narrow;
  const Value result = apply(scalar, operands, dtype, lanes);
  const Value fast = emitWithGpuMath(*this, result.getDefiningOp());
  return fast ? fast : result;
}

Value GpuElements::apply(Operation &scalar, SmallVector<Value> operands, Type dtype, int64_t lanes) {
  lanes = llvm::any_of(operands, isVector) ? lanes : 1;
  for (Value &operand : operands)
    operand = splat(operand, lanes);
  Operation *copy = clone(scalar);
  copy->setOperands(operands);
  copy->getResult(0).setType(withLanes(dtype, lanes));
  return copy->getResult(0);
}

// A sum or product of two bf16s, rounded to f32 and then to bf16, equals the one that is rounded only once.
// So the GPU's own arithmetic, which takes pairs of them, gives ATen's bits. Returns null for any other op.
Value GpuElements::computeInBf16(Operation &scalar, const Values &values, int64_t lanes) {
  if (isa<arith::ExtFOp>(scalar) && scalar.getOperand(0).getType().isBF16())
    return values.at(scalar.getOperand(0));
  if (!isa<arith::AddFOp, arith::SubFOp, arith::MulFOp, arith::NegFOp>(scalar))
    return nullptr;
  SmallVector<Value> operands;
  for (const Value operand : scalar.getOperands()) {
    auto widened = operand.getDefiningOp<arith::ExtFOp>();
    APFloat constant(0.0F);
    bool losesBits = true;
    if (matchPattern(operand, m_ConstantFloat(&constant)))
      constant.convert(APFloat::BFloat(), APFloat::rmNearestTiesToEven, &losesBits);
    if (widened && widened.getIn().getType().isBF16())
      operands.push_back(values.at(widened.getIn()));
    else if (!losesBits)
      operands.push_back(arith::ConstantOp::create(*this, getFloatAttr(getBF16Type(), constant)));
    else
      return nullptr;
  }
  return apply(scalar, operands, getBF16Type(), lanes);
}

// A register holds two of them. A shift and a mask take one instruction each, where `cvt` first splits the pair.
Value GpuElements::widenBf16(Value value) {
  const int64_t lanes = cast<VectorType>(value.getType()).getNumElements();
  const auto word = [&](uint32_t bits) { return arith::ConstantIntOp::create(*this, static_cast<int32_t>(bits), 32); };
  const Value pairs = LLVM::BitcastOp::create(*this, VectorType::get({lanes / 2}, getI32Type()), value);
  SmallVector<Value> elements;
  for (int64_t number = 0; number < lanes / 2; ++number) {
    const Value pair = vector::ExtractOp::create(*this, pairs, number);
    const Value low = arith::ShLIOp::create(*this, pair, word(16));
    const Value high = arith::AndIOp::create(*this, pair, word(0xFFFF0000));
    for (const Value bits : {low, high})
      elements.push_back(arith::BitcastOp::create(*this, getF32Type(), bits));
  }
  return vector::FromElementsOp::create(*this, withLanes(getF32Type(), lanes), elements).getResult();
}

} // namespace fsdpc
