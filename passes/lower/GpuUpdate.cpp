// An update kernel for a GPU. Each block finds its part of a range in the launch's table.

#include "mlir/Dialect/LLVMIR/NVVMDialect.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"
#include "passes/kernels/Tiling.h"
#include "passes/lower/GpuElements.h"
#include "passes/lower/KernelLoops.h"

#include <fsdpc/update_abi.h>

using namespace mlir;

namespace fsdpc {
namespace {

/// A thread needs this many loads of 16 bytes in flight to keep the memory busy.
constexpr int64_t kLoadsInFlight = 4;
constexpr unsigned kGlobalMemory = 1;

class GpuUpdate : public GpuElements {
public:
  explicit GpuUpdate(func::FuncOp kernel)
      : GpuElements(kernel, 32, arith::IntegerOverflowFlags::nsw | arith::IntegerOverflowFlags::nuw),
        op(*kernel.getOps<GenericOp>().begin()), lanes(kVectorBytes / bytesOf(dtypeOf(op->getOpOperand(0)))),
        vectors(llvm::divideCeil(kLoadsInFlight, op.getNumDpsInputs())) {
    llvm::copy_if(kernel.getArguments(), std::back_inserter(memrefs),
                  [](Value argument) { return isa<MemRefType>(argument.getType()); });
    pointer = LLVM::LLVMPointerType::get(getContext(), kGlobalMemory);
  }

  void build() {
    auto function = beginKernel();
    table = function.getArgument(0);
    thread = NVVM::ThreadIdXOp::create(*this, getI32Type(),
                                       LLVM::ConstantRangeAttr::get(getContext(), 32, 0, FSDPC_UPDATE_THREADS));
    const Value block = NVVM::BlockIdXOp::create(*this, getI32Type());
    const Value range = findRange(block);
    words = multiply(range, integer(FSDPC_UPDATE_WORD_TENSORS + std::ssize(memrefs)));

    const Value first =
        multiply(arith::ExtUIOp::create(*this, getI64Type(), arith::SubIOp::create(*this, block, firstBlockOf(range))),
                 wide(FSDPC_UPDATE_BLOCK_ELEMENTS));
    const Value left = arith::SubIOp::create(*this, word(FSDPC_UPDATE_WORD_ELEMENTS), first);
    const Value count = arith::SelectOp::create(
        *this, skips(function.getArgument(2), function.getArgument(1)), integer(0),
        arith::TruncIOp::create(*this, getI32Type(),
                                arith::MinSIOp::create(*this, left, wide(FSDPC_UPDATE_BLOCK_ELEMENTS))));
    bind([&] { return count; },
         [&, number = 0]() mutable {
           const Type dtype = getElementTypeOrSelf(memrefs[number]);
           return advance(addressIn(FSDPC_UPDATE_WORD_TENSORS + number++), dtype, first);
         });
    computeUniforms(LLVM::LoadOp::create(*this, getF64Type(), function.getArgument(1)),
                    addressIn(FSDPC_UPDATE_WORD_NUMBERS), [&](Operation &each) { return evaluate(each, uniforms, 1); });

    Value squares = updateElements(count);
    if (!squares.getType().isF64())
      squares = arith::ExtFOp::create(*this, getF64Type(), squares);
    storeSumOverBlock(squares, advance(function.getArgument(3), getF64Type(), block));
    LLVM::ReturnOp::create(*this, ValueRange());
  }

private:
  Value wide(int64_t value) { return arith::ConstantIntOp::create(*this, value, 64); }
  Value isEqual(Value a, Value b) { return arith::CmpIOp::create(*this, arith::CmpIPredicate::eq, a, b); }

  LLVM::LLVMFuncOp beginKernel() {
    tableType = LLVM::LLVMStructType::getLiteral(getContext(),
                                                 {LLVM::LLVMArrayType::get(getI32Type(), FSDPC_UPDATE_TABLE_RANGES),
                                                  LLVM::LLVMArrayType::get(getI64Type(), FSDPC_UPDATE_TABLE_WORDS)});
    auto function = beginFunction({LLVM::LLVMPointerType::get(getContext()), pointer, pointer, pointer});
    function.setArgAttr(0, LLVM::LLVMDialect::getByValAttrName(), TypeAttr::get(tableType));
    function.setArgAttr(0, LLVM::LLVMDialect::getAlignAttrName(), getI64IntegerAttr(alignof(fsdpc_update_table)));
    markAsKernel(function, FSDPC_UPDATE_THREADS);
    return function;
  }

  Value readTable(int32_t field, Value index, Type type) {
    return LLVM::LoadOp::create(
        *this, type,
        LLVM::GEPOp::create(*this, table.getType(), tableType, table, ArrayRef<LLVM::GEPArg>{0, field, index}));
  }
  Value firstBlockOf(Value range) { return readTable(0, range, getI32Type()); }
  /// One of the words of this block's range.
  Value word(int64_t number) { return readTable(1, add(words, integer(number)), getI64Type()); }
  Value addressIn(int64_t number) { return LLVM::IntToPtrOp::create(*this, pointer, word(number)); }

  /// A binary search for the last range that starts no later than the block.
  Value findRange(Value block) {
    Value range = integer(0);
    for (int64_t step = FSDPC_UPDATE_TABLE_RANGES / 2; step > 0; step /= 2) {
      const Value next = add(range, integer(step));
      range = arith::SelectOp::create(
          *this, arith::CmpIOp::create(*this, arith::CmpIPredicate::sle, firstBlockOf(next), block), next, range);
    }
    return range;
  }

  /// Where `skip` is null, the load goes to `readable`, and so needs no branch.
  Value skips(Value skip, Value readable) {
    const Value exists =
        LLVM::ICmpOp::create(*this, LLVM::ICmpPredicate::ne, skip, LLVM::ZeroOp::create(*this, pointer));
    const Value flag = LLVM::LoadOp::create(*this, getF64Type(), LLVM::SelectOp::create(*this, exists, skip, readable));
    const Value zero = arith::ConstantOp::create(*this, getF64FloatAttr(0));
    return arith::AndIOp::create(*this, exists, arith::CmpFOp::create(*this, arith::CmpFPredicate::UNE, flag, zero));
  }

  Value areAllAligned() {
    Value excess = integer(0);
    for (const Value memref : memrefs) {
      const int64_t bytes = std::min<int64_t>(kVectorBytes, lanes * bytesOf(getElementTypeOrSelf(memref)));
      const Value address = LLVM::PtrToIntOp::create(*this, getI32Type(), memories.at(memref).start);
      excess = arith::OrIOp::create(*this, excess, arith::AndIOp::create(*this, address, integer(bytes - 1)));
    }
    return isEqual(excess, integer(0));
  }

  /// All loads come before the first store. Returns `squares` with those of these tiles.
  Value updateTiles(MutableArrayRef<Tile> tiles, Value squares) {
    for (Tile &tile : tiles)
      load(tile);
    for (const Tile &tile : tiles) {
      storeResults(tile);
      squares = addToRow(tile, squares);
    }
    return squares;
  }

  /// Each element belongs to exactly one thread, since the update is in place. Returns this thread's sum of squares.
  Value updateElements(Value count) {
    const Value step = integer(FSDPC_UPDATE_THREADS);
    const Value share =
        arith::SelectOp::create(*this, areAllAligned(), divide(count, integer(lanes * vectors)), integer(0));
    const Value ofVectors = loop(thread, share, step, identityOf(op), [&](Value number, Value squares) {
      SmallVector<Tile, 4> tiles;
      for (int64_t turn = 0; turn < vectors; ++turn)
        tiles.push_back({op, {multiply(add(number, multiply(share, integer(turn))), integer(lanes))}, lanes});
      return updateTiles(tiles, squares);
    });
    const Value firstSingle = add(multiply(share, integer(lanes * vectors)), thread);
    return loop(firstSingle, count, step, ofVectors, [&](Value column, Value squares) {
      Tile tile{op, {column}};
      return updateTiles(tile, squares);
    });
  }

  /// A shuffle moves 32 bits.
  Value exchangeInWarp(Value own, int64_t distance) {
    const auto pair = VectorType::get({2}, getI32Type());
    const Value halves = LLVM::BitcastOp::create(*this, pair, own);
    const auto others = llvm::map_to_vector(llvm::seq<int64_t>(2), [&](int64_t half) -> Value {
      return NVVM::ShflOp::create(*this, getI32Type(), integer(-1), vector::ExtractOp::create(*this, halves, half),
                                  integer(distance), integer(kWarpThreads - 1), NVVM::ShflKind::bfly, nullptr);
    });
    return LLVM::BitcastOp::create(*this, getF64Type(), vector::FromElementsOp::create(*this, pair, others));
  }

  /// The order of the sum is the same at each launch.
  void storeSumOverBlock(Value own, Value target) {
    constexpr int64_t kWarps = FSDPC_UPDATE_THREADS / kWarpThreads;
    for (int64_t distance = kWarpThreads / 2; distance > 0; distance /= 2)
      own = arith::AddFOp::create(*this, own, exchangeInWarp(own, distance));
    const Value slots = shareAmongWarps(own, thread, kWarps, "squares");
    when(isEqual(thread, integer(0)), [&] {
      Value total = loadSlot(slots, getF64Type(), 0);
      for (int64_t warp = 1; warp < kWarps; ++warp)
        total = arith::AddFOp::create(*this, total, loadSlot(slots, getF64Type(), warp));
      LLVM::StoreOp::create(*this, total, target);
    });
  }

  GenericOp op;
  /// A vector has 16 bytes of the gradient, and the same elements of the other tensors.
  int64_t lanes;
  /// The vectors that a thread holds at once.
  int64_t vectors;
  SmallVector<Value> memrefs;
  Type tableType;
  Value table;
  /// Where the range's words start in the table.
  Value words;
  Value thread;
};

} // namespace

LogicalResult buildGpuUpdate(Operation *kernel) {
  GpuUpdate(cast<func::FuncOp>(kernel)).build();
  return success();
}

} // namespace fsdpc
