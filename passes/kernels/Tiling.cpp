#include "passes/kernels/Tiling.h"

#include "passes/Passes.h"
#include "passes/analysis/Calls.h"

using namespace mlir;

namespace fsdpc {
namespace {

constexpr int64_t kMaxLanes = 8;
/// With more threads in a block, each would have fewer than 128 registers.
constexpr int64_t kMaxTeamThreads = 512;
/// Of a row that is kept in registers, a thread holds this many elements, and at most twice as many.
constexpr int64_t kHeldElements = 16;
static_assert(kMaxTeamThreads * kHeldElements == kMaxSummedColumns);
/// About as many threads as an H100 or an A100 holds at once, of a kernel that needs 128 registers.
constexpr int64_t kResidentThreads = 132 * kMaxTeamThreads;

constexpr std::pair<StringLiteral, int64_t Tiling::*> kTilingFields[] = {{"threads", &Tiling::threads},
                                                                         {"lanes", &Tiling::lanes},
                                                                         {"vectors", &Tiling::vectors},
                                                                         {"team_threads", &Tiling::teamThreads},
                                                                         {"teams", &Tiling::teams},
                                                                         {"unrolled_loop", &Tiling::unrolledLoop},
                                                                         {"has_remainder", &Tiling::hasRemainder},
                                                                         {"index_bits", &Tiling::indexBits}};

int64_t ceilDivide(int64_t a, int64_t b) { return (a + b - 1) / b; }
int64_t roundUp(int64_t a, int64_t b) { return ceilDivide(a, b) * b; }

/// The largest power of two, up to `limit`, that divides the size at every batch.
int64_t powerOfTwoIn(const Polynomial &size, int64_t limit) {
  while (!size.dividedBy(limit))
    limit /= 2;
  return limit;
}

Polynomial widestPieceOf(const Kernel &kernel) {
  return llvm::max_element(kernel.pieces,
                           [](const Kernel::Piece &a, const Kernel::Piece &b) {
                             return a.columns.asConstant() < b.columns.asConstant();
                           })
      ->columns;
}

class Chooser {
public:
  Chooser(const Kernel &kernel, const compute::Bounds &bounds)
      : kernel(kernel), bounds(bounds), column(kernel.loops.size() - 1), columns(intervalOf(widestPieceOf(kernel))) {}

  Tiling choose() {
    const bool hasTeams = kernel.reduces() || kernel.stores(Kernel::Scope::Row) || kernel.stores(Kernel::Scope::Column);
    chooseLanes(/*mayLeaveRemainder=*/!hasTeams && column == 0 && kernel.pieces.size() == 1);
    if (hasTeams)
      chooseTeams();
    else
      chooseUnrolling();
    tiling.indexBits = fitsIn32Bits() ? 32 : 64;
    return tiling;
  }

private:
  compute::Bounds::Interval intervalOf(const Polynomial &size) const {
    constexpr compute::Bounds::Interval kUnknown = {0, int64_t{1} << 60};
    return bounds.getInterval(size.toExpr(kernel.nodes[0].tensor.getContext())).value_or(kUnknown);
  }

  auto loadsAlongRows() const {
    return llvm::make_filter_range(kernel.nodes, [&](const Kernel::Node &node) {
      return node.kind == Kernel::Node::Kind::Load && node.place.stepOf(column) != 0;
    });
  }

  /// The narrowest dtype gets the widest access, and the others several of them.
  void chooseLanes(bool mayLeaveRemainder) {
    int64_t bytes = kVectorBytes;
    for (const Kernel::Node &load : loadsAlongRows())
      bytes = std::min(bytes, compute::typeOf(load.tensor).getElementBytes());
    for (const Kernel::Store &store : kernel.pieces[0].stores)
      if (store.scope != Kernel::Scope::Row)
        bytes = std::min(bytes, compute::typeOf(store.tensor).getElementBytes());
    tiling.lanes = std::min(kVectorBytes / bytes, kMaxLanes);
    if (mayLeaveRemainder)
      tiling.hasRemainder = static_cast<int64_t>(!kernel.loops[0].dividedBy(tiling.lanes));
    else
      for (const Kernel::Piece &piece : kernel.pieces)
        tiling.lanes = powerOfTwoIn(piece.columns, tiling.lanes);
  }

  /// A thread needs this many vectors of each operand in flight to keep the memory busy.
  int64_t vectorsInFlight() const { return std::min<int64_t>(kMaxLanes / tiling.lanes, 4); }

  /// Along a loop over which an operand is broadcast, as a rotary table is over heads, vectors share its loads.
  bool tryUnrollingRows(size_t loop) {
    int64_t ownBytes = 0;
    bool isAnyShared = false;
    for (const Kernel::Node &load : loadsAlongRows()) {
      isAnyShared |= load.place.stepOf(loop) == 0;
      ownBytes += load.place.stepOf(loop) == 0 ? 0 : tiling.lanes * compute::typeOf(load.tensor).getElementBytes();
    }
    const bool needsFewRegisters = ownBytes <= 2 * kVectorBytes * std::ssize(kernel.pieces);
    tiling.vectors = powerOfTwoIn(kernel.loops[loop], needsFewRegisters ? 4 : 2);
    tiling.unrolledLoop = static_cast<int64_t>(loop);
    return isAnyShared && tiling.vectors > 1;
  }

  void chooseUnrolling() {
    for (size_t loop = column; loop-- > 0;)
      if (tryUnrollingRows(loop))
        return;
    tiling.unrolledLoop = static_cast<int64_t>(column);
    tiling.vectors = columns.high >= kWarpThreads * tiling.lanes * vectorsInFlight() ? vectorsInFlight() : 1;
  }

  void chooseTeams() {
    constexpr int64_t kSmallBlockThreads = 128;
    const int64_t rowVectors = std::max<int64_t>(columns.high / tiling.lanes, 1);
    const bool sumsColumns = kernel.stores(Kernel::Scope::Column);
    if (sumsColumns && !kernel.reduces()) {
      // These threads exchange nothing, so a team may span blocks.
      tiling.vectors = std::min(vectorsInFlight(), rowVectors);
      tiling.teamThreads = ceilDivide(rowVectors, tiling.vectors);
    } else {
      tiling.teamThreads = teamThreadsFor(rowVectors);
      tiling.threads = tiling.teamThreads > kWarpThreads ? tiling.teamThreads : kSmallBlockThreads;
      tiling.vectors = canHoldRow() ? ceilDivide(rowVectors, tiling.teamThreads) : 0;
    }
    // Each team writes a row of partial sums, so there are only enough of them to fill the GPU.
    const int64_t resident = kResidentThreads * (kernel.reduces() ? 1 : 2) / tiling.teamThreads;
    if (sumsColumns)
      tiling.teams = std::max<int64_t>(std::min(resident, intervalOf(kernel.loops[0]).high / kMinRowsInSum), 1);
  }

  /// Part of a warp, or whole warps.
  int64_t teamThreadsFor(int64_t rowVectors) const {
    int64_t vectors = std::min<int64_t>(kHeldElements / tiling.lanes, 4);
    if (rowVectors % (kWarpThreads * vectors) != 0 && rowVectors % (kWarpThreads * (vectors + 1)) == 0)
      ++vectors;
    const int64_t threads = ceilDivide(rowVectors, vectors);
    if (threads <= kWarpThreads)
      return static_cast<int64_t>(llvm::PowerOf2Ceil(threads));
    // A row that is long only in the largest batch would leave most of a large team idle.
    const int64_t limit = lengthVariesLittle() ? kMaxTeamThreads : 4 * kWarpThreads;
    return std::min(roundUp(threads, kWarpThreads), limit);
  }

  bool lengthVariesLittle() const { return columns.high <= 2 * columns.low; }

  /// Registers are laid out for the longest row, and a shorter one takes as many instructions.
  bool canHoldRow() const {
    constexpr int64_t kShortRow = 256;
    return columns.low > 0 && columns.high <= 2 * kHeldElements * tiling.teamThreads &&
           (lengthVariesLittle() || columns.high <= kShortRow);
  }

  bool fitsIn32Bits() const {
    // A counter may pass the end of its loop by one grid of threads.
    constexpr int64_t kLimit = INT32_MAX - (int64_t{1} << 20);
    return intervalOf(productOf(kernel.loops)).high < kLimit &&
           llvm::all_of(
               kernel.nodes,
               [&](const Kernel::Node &node) {
                 return node.kind != Kernel::Node::Kind::Load ||
                        intervalOf(node.place.atEnd(kernel.loops) - node.place.offset).high < kLimit;
               });
  }

  const Kernel &kernel;
  const compute::Bounds &bounds;
  size_t column;
  compute::Bounds::Interval columns;
  Tiling tiling;
};

} // namespace

Tiling Tiling::choose(const Kernel &kernel, const compute::Bounds &bounds) { return Chooser(kernel, bounds).choose(); }

std::optional<Tiling> Tiling::read(Operation *kernel) {
  auto fields = kernel->getAttrOfType<DictionaryAttr>(kTilingAttribute);
  Tiling tiling;
  for (const auto &[name, member] : kTilingFields) {
    const std::optional<int64_t> value = fields ? integerOf(fields.get(name)) : std::nullopt;
    if (!value)
      return std::nullopt;
    tiling.*member = *value;
  }
  return tiling;
}

void Tiling::write(Operation *kernel) const {
  Builder builder(kernel->getContext());
  NamedAttrList fields;
  for (const auto &[name, member] : kTilingFields)
    fields.set(name, builder.getI64IntegerAttr(this->*member));
  kernel->setAttr(kTilingAttribute, fields.getDictionary(builder.getContext()));
}

AffineExpr Tiling::countBlocks(const Kernel &kernel, MLIRContext *context) const {
  const auto divided = [&](const Polynomial &size, int64_t divisor) {
    return size.dividedBy(divisor).value_or(Polynomial(size.toExpr(context).ceilDiv(divisor)));
  };
  Sizes sizes = kernel.loops;
  if (teamThreads > 0) {
    sizes.back() = teamThreads;
    sizes[0] = teams > 0 ? teams : sizes[0];
  } else {
    sizes.back() = divided(widestPieceOf(kernel), lanes);
    sizes[unrolledLoop] = divided(sizes[unrolledLoop], vectors);
  }
  return divided(productOf(sizes), threads).toExpr(context);
}

int64_t alignmentOf(const Kernel::Node &load, size_t rank) {
  const int64_t bytes = compute::typeOf(load.tensor).getElementBytes();
  // Only a view that changes the dtype is loaded as such, and its own offset is not in the place.
  int64_t elements = load.tensor.getDefiningOp<compute::ViewOp>() ? 1 : kVectorBytes / bytes;
  elements = powerOfTwoIn(load.place.offset, elements);
  for (size_t loop = 0; loop + 1 < rank; ++loop)
    elements = powerOfTwoIn(load.place.stepOf(loop), elements);
  return elements * bytes;
}

} // namespace fsdpc
