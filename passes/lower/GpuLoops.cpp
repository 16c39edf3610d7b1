// Shares a kernel's loops among the threads of a GPU, as its `Tiling` says.

#include "mlir/Dialect/LLVMIR/NVVMDialect.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "passes/Passes.h"
#include "passes/kernels/Overwrite.h"
#include "passes/kernels/Tiling.h"
#include "passes/lower/GpuElements.h"
#include "passes/lower/KernelLoops.h"

using namespace mlir;

namespace fsdpc {
namespace {

class GpuWalk : public GpuElements {
public:
  GpuWalk(func::FuncOp kernel, const Tiling &tiling)
      : GpuElements(kernel, tiling.indexBits, arith::IntegerOverflowFlags::nsw | arith::IntegerOverflowFlags::nuw),
        tiling(tiling), isInPlace(kernel->hasAttr(kInPlaceAttribute)), ops(kernel.getOps<GenericOp>()) {}

  void build() {
    beginKernel();
    thread = toIndex(NVVM::ThreadIdXOp::create(*this, getI32Type(),
                                               LLVM::ConstantRangeAttr::get(getContext(), 32, 0, tiling.threads)));
    block = toIndex(NVVM::BlockIdXOp::create(*this, getI32Type()));
    if (tiling.teamThreads > 0)
      walkRows();
    else
      walkElements();
    LLVM::ReturnOp::create(*this, ValueRange());
  }

private:
  using Tiles = SmallVector<Tile, 4>;

  Value toIndex(Value value) {
    const int64_t bits = value.getType().getIntOrFloatBitWidth();
    const Type type = getIntegerType(tiling.indexBits);
    if (bits == tiling.indexBits)
      return value;
    return bits < tiling.indexBits ? Value(arith::ExtUIOp::create(*this, type, value))
                                   : arith::TruncIOp::create(*this, type, value);
  }

  Value isBelow(Value a, Value b) { return arith::CmpIOp::create(*this, arith::CmpIPredicate::ult, a, b); }
  Value clamp(Value counter, Value size) {
    return arith::MinUIOp::create(*this, counter, arith::SubIOp::create(*this, size, integer(1)));
  }
  Value threadInGrid() { return add(multiply(block, integer(tiling.threads)), thread); }

  void beginKernel() {
    const ArrayRef<int64_t> places = kernel->getAttrOfType<DenseI64ArrayAttr>(kNumbersAttribute).asArrayRef();
    const unsigned numbers = places.empty() ? 0 : *llvm::max_element(places) + 1;
    SmallVector<Type> arguments(numbers, getI64Type());
    arguments.append(llvm::count_if(kernel.getArgumentTypes(), llvm::IsaPred<MemRefType>), pointer);
    auto function = beginFunction(arguments);
    markAsKernel(function, tiling.threads);
    // Unless the kernel is in place, no result overlaps anything else. But if ptxas knew that, it would move a held
    // row's loads behind a barrier, and the block would wait for memory twice.
    const bool ordersLoads = tiling.vectors > 0 && tiling.teamThreads > kWarpThreads && llvm::any_of(ops, reducesRows);
    for (unsigned number = numbers; number < arguments.size() && !ordersLoads && !isInPlace; ++number)
      function.setArgAttr(number, LLVM::LLVMDialect::getNoAliasAttrName(), getUnitAttr());
    bind([&, next = 0]() mutable { return toIndex(function.getArgument(places[next++])); },
         [&, next = numbers]() mutable -> Value { return function.getArgument(next++); });
  }

  /// The vectors in the op's part of a row, unless that number is dynamic.
  std::optional<int64_t> staticVectorsOf(GenericOp op) const {
    const int64_t columns = op.getStaticLoopRanges().back();
    return ShapedType::isDynamic(columns) ? std::nullopt : std::optional(columns / tiling.lanes);
  }
  Value vectorsOf(GenericOp op) { return divide(columnsOf(op), integer(tiling.lanes)); }

  /// The row's vector `number`. If the op may lack it, its loads repeat the last one, and so need no branch.
  Tile tileAt(GenericOp op, ArrayRef<Value> row, Value number, bool mayLack) {
    Tile tile{op, SmallVector<Value>(row), tiling.lanes, mayLack ? isBelow(number, vectorsOf(op)) : nullptr};
    tile.counters.push_back(multiply(mayLack ? clamp(number, vectorsOf(op)) : number, integer(tiling.lanes)));
    return tile;
  }

  Tile loaded(Tile tile) {
    load(tile);
    return tile;
  }

  /// A thread takes the same vector of each piece, so that the halves of a rotation share their loads.
  void walkElements() {
    GenericOp widest =
        *llvm::max_element(ops, [&](GenericOp a, GenericOp b) { return staticVectorsOf(a) < staticVectorsOf(b); });
    SmallVector<Value> sizes = loops;
    sizes.back() = vectorsOf(widest);
    const size_t unrolled = tiling.unrolledLoop;
    const Value whole = sizes[unrolled];
    const Value share = sizes[unrolled] = divide(add(whole, integer(tiling.vectors - 1)), integer(tiling.vectors));
    // A loop over rows is unrolled only if it divides.
    const bool divides = unrolled + 1 < sizes.size() || staticVectorsOf(widest).value_or(1) % tiling.vectors == 0;
    Value count = integer(1);
    for (const Value size : sizes)
      count = multiply(count, size);

    const Value number = threadInGrid();
    when(isBelow(number, count), [&] {
      const SmallVector<Value> first = countersAt(number, sizes);
      Tiles tiles;
      for (int64_t turn = 0; turn < tiling.vectors; ++turn) {
        SmallVector<Value> counters = first;
        counters[unrolled] = add(first[unrolled], multiply(share, integer(turn)));
        // Past the end a thread repeats the last vector. It stores the same values again, unless the kernel is in
        // place, where it may have loaded another thread's results.
        const bool mayRepeat = !divides && turn > 0;
        const Value isOwn = mayRepeat && isInPlace ? isBelow(counters[unrolled], whole) : nullptr;
        if (mayRepeat)
          counters[unrolled] = clamp(counters[unrolled], whole);
        for (GenericOp op : ops) {
          Tile &tile = tiles.emplace_back(loaded(tileAt(op, ArrayRef(counters).drop_back(), counters.back(),
                                                        staticVectorsOf(op) != staticVectorsOf(widest))));
          if (isOwn)
            tile.exists = tile.exists ? arith::AndIOp::create(*this, tile.exists, isOwn) : isOwn;
        }
      }
      for (const Tile &tile : tiles)
        storeResults(tile);
    });
    if (tiling.hasRemainder != 0) {
      const Value column = add(multiply(whole, integer(tiling.lanes)), number);
      when(isBelow(number, remainder(loops[0], integer(tiling.lanes))),
           [&] { storeResults(loaded({widest, {column}})); });
    }
  }

  static bool sumsColumns(GenericOp op) { return op.getNumReductionLoops() > 0 && !reducesRows(op); }

  /// This thread's part of a row that the team holds in registers.
  Tiles heldTiles(GenericOp op, ArrayRef<Value> row) {
    Tiles tiles;
    for (int64_t turn = 0; turn < tiling.vectors; ++turn) {
      const int64_t first = turn * tiling.teamThreads;
      if (first < staticVectorsOf(op).value_or(INT64_MAX))
        tiles.push_back(
            tileAt(op, row, add(member, integer(first)), first + tiling.teamThreads > staticVectorsOf(op).value_or(0)));
    }
    return tiles;
  }

  void walkRows() {
    const bool isBlock = tiling.teamThreads == tiling.threads;
    const int64_t blockTeams = tiling.threads / tiling.teamThreads;
    const Value size = integer(tiling.teamThreads);
    // The first form cannot overflow where teams are larger than their rows.
    const bool isInBlock = tiling.threads % tiling.teamThreads == 0;
    const Value team =
        isInBlock ? add(multiply(block, integer(blockTeams)), divide(thread, size)) : divide(threadInGrid(), size);
    member = remainder(isInBlock ? thread : threadInGrid(), size);
    when(isBlock ? nullptr : isBelow(team, tiling.teams > 0 ? integer(tiling.teams) : rows), [&] {
      if (tiling.teams > 0)
        sumColumns(team);
      else
        walkRow(countersOf(team), {});
    });
  }

  /// Team `t` takes the rows `t`, `t + teams`, and so on. Its sums stay in registers, and become row `t` of the result.
  void sumColumns(Value team) {
    Tiles results;
    for (GenericOp op : llvm::make_filter_range(ops, sumsColumns))
      llvm::append_range(results, heldTiles(op, team));
    const SmallVector<Value> zeros(results.size(), splat(identityOf(results[0].op), tiling.lanes));
    auto overRows = scf::ForOp::create(*this, team, rows, integer(tiling.teams), zeros);
    {
      const InsertionGuard guard(*this);
      setInsertionPointToStart(overRows.getBody());
      scf::YieldOp::create(*this, walkRow(overRows.getInductionVar(), overRows.getRegionIterArgs()));
    }
    for (size_t number = 0; number < results.size(); ++number) {
      Tile &tile = results[number];
      when(tile.exists, [&] { store(tile, tile.op.getDpsInitsMutable()[0], overRows.getResult(number)); });
    }
  }

  /// Returns the column sums with this row added.
  SmallVector<Value> walkRow(ValueRange counters, ValueRange columnSums) {
    const SmallVector<Value> row = counters;
    // All loads come first, so that they are in flight together. LLVM merges those that several ops have.
    SmallVector<Tiles, 0> held;
    for (GenericOp op : ops) {
      held.push_back(isPerRow(op) ? Tiles{{op, row, 1, isBelow(member, integer(1))}} : heldTiles(op, row));
      for (Tile &tile : held.back())
        load(tile);
    }
    SmallVector<Value> sums;
    for (auto [op, tiles] : llvm::zip_equal(ops, held)) {
      const auto visit = [&](const Tile &tile, Value total) -> Value {
        if (total)
          return addToRow(tile, total);
        if (sumsColumns(tile.op))
          sums.push_back(addToColumns(tile, columnSums[sums.size()]));
        else
          storeResults(tile);
        return nullptr;
      };
      // One thread stores a row's number, which all others of the team must have loaded.
      if (isInPlace && isPerRow(op) && tiling.teams == 0)
        waitForTeam();
      Value total = reducesRows(op) ? identityOf(op) : Value();
      for (const Tile &tile : tiles)
        total = visit(tile, total);
      if (tiles.empty())
        total = loop(member, vectorsOf(op), integer(tiling.teamThreads), total, [&](Value number, Value soFar) {
          return visit(loaded(tileAt(op, row, number, /*mayLack=*/false)), soFar);
        });
      if (total)
        totals[op.getDpsInits()[0]] = reduceOverWarps(op, reduceInWarp(op, total));
    }
    return sums;
  }

  Value word(int64_t value) { return arith::ConstantIntOp::create(*this, value, 32); }

  /// The mask of the warp's threads that are in this thread's team.
  Value membersInWarp() {
    if (tiling.teamThreads >= kWarpThreads)
      return word(-1);
    const Value first = arith::AndIOp::create(*this, NVVM::ThreadIdXOp::create(*this, getI32Type()),
                                              word(kWarpThreads - tiling.teamThreads));
    return arith::ShLIOp::create(*this, word((1 << tiling.teamThreads) - 1), first);
  }

  void waitForTeam() {
    if (tiling.teamThreads > kWarpThreads)
      NVVM::Barrier0Op::create(*this);
    else
      NVVM::SyncWarpOp::create(*this, membersInWarp());
  }

  /// Every thread of the team's part of the warp gets the same bits.
  Value reduceInWarp(GenericOp op, Value own) {
    const int64_t lanes = std::min(tiling.teamThreads, kWarpThreads);
    const Value members = membersInWarp();
    for (int64_t distance = lanes / 2; distance > 0; distance /= 2)
      own = combine(op, own,
                    NVVM::ShflOp::create(*this, getF32Type(), members, own, word(distance), word(kWarpThreads - 1),
                                         NVVM::ShflKind::bfly, nullptr));
    return own;
  }

  /// A team of several warps is a whole block. Each reduction has its own shared memory.
  Value reduceOverWarps(GenericOp op, Value own) {
    const int64_t warps = tiling.teamThreads / kWarpThreads;
    if (warps <= 1)
      return own;
    const Value slots = shareAmongWarps(own, thread, warps, Twine(totals.size()));
    Value total = loadSlot(slots, getF32Type(), 0);
    for (int64_t warp = 1; warp < warps; ++warp)
      total = combine(op, total, loadSlot(slots, getF32Type(), warp));
    // The next row writes these slots again. The barrier of another reduction would also keep it from doing so early.
    if (tiling.teams > 0 && llvm::count_if(ops, reducesRows) == 1)
      NVVM::Barrier0Op::create(*this);
    return total;
  }

  const Tiling tiling;
  const bool isInPlace;
  SmallVector<GenericOp> ops;
  Value thread;
  Value block;
  /// The thread's number in its team.
  Value member;
};

} // namespace

LogicalResult buildGpuLoops(Operation *kernel) {
  const std::optional<Tiling> tiling = Tiling::read(kernel);
  if (!tiling || !kernel->hasAttrOfType<DenseI64ArrayAttr>(kNumbersAttribute))
    return kernel->emitOpError("is no kernel that fuse-kernels wrote for CUDA");
  GpuWalk(cast<func::FuncOp>(kernel), *tiling).build();
  return success();
}

} // namespace fsdpc
