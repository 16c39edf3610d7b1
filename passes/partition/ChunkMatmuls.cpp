#include "passes/Passes.h"
#include "passes/analysis/Aliases.h"
#include "passes/partition/Emitter.h"

using namespace mlir;

namespace fsdpc {

#define GEN_PASS_DEF_CHUNKMATMULS
#include "passes/Passes.h.inc"

namespace {

/// All but one chunk's transfer can hide, but each chunk passes over the matmul's result or its input again.
constexpr int64_t kMaxChunks = 4;
/// Below this, a collective's latency outweighs its transfer.
constexpr int64_t kGpuChunkBytes = 16 << 20;

class MatmulChunker {
public:
  MatmulChunker(compute::ShuffleCallOp shuffle, const compute::Bounds &bounds, int64_t minBytes)
      : shuffle(shuffle), bounds(bounds), minBytes(minBytes), build(shuffle.getLoc(), shuffle) {}

  /// An all-gather of rows whose only readers are matmuls, of which the first sums over its columns.
  void chunkGather() {
    const Value gathered = shuffle.getResult(0);
    const SmallVector<OpOperand *> uses = getConsumers(gathered);
    const auto isLhs = [&](OpOperand *use) {
      auto matmul = dyn_cast<compute::MatmulOp>(use->getOwner());
      return matmul && (matmul.isMm() || matmul.isAddmm()) && isPlain(matmul) && use == &matmul.getLhsMutable() &&
             compute::typeOf(matmul.getResult(0)).isRowMajor();
    };
    if (uses.empty() || !llvm::all_of(uses, isLhs) || !findWholeResult(uses[0]->get()))
      return;
    const Sizes matrix = sizesOf(uses[0]->get());
    const auto isTransposed = [&](OpOperand *use) {
      const Strided seen(use->get());
      return use->getOwner()->getNumOperands() == 2 && seen.offset == 0 && seen.sizes == Sizes{matrix[1], matrix[0]} &&
             seen.strides == Sizes{1, matrix[1]};
    };
    if (!chooseChunks(gathered, matrix[1]) || !llvm::all_of(uses, [&](OpOperand *use) {
          return Strided(use->get()) == Strided(uses[0]->get()) || isTransposed(use);
        }))
      return;
    const Value own = build.reshape(shuffle.getInput(), withColumns(shuffle.getInput(), matrix[1]));
    SmallVector<Value> pieces;
    for (int64_t chunk = 0; chunk < chunks; ++chunk)
      pieces.push_back(build.reshape(shuffleChunk(build.clone(columnsOf(own, chunk))), {matrix[0], width}));
    for (OpOperand *use : uses) {
      auto matmul = cast<compute::MatmulOp>(use->getOwner());
      build.setInsertionPoint(matmul);
      build.setLoc(matmul.getLoc());
      SmallVector<Value> rows;
      Value sum = matmul.getAddend();
      for (auto [chunk, piece] : llvm::enumerate(pieces)) {
        if (Strided(use->get()) != Strided(uses[0]->get()))
          rows.push_back(multiply(nullptr, build.permute(piece, {1, 0}), matmul.getRhs()));
        else
          sum = multiply(sum, piece, build.narrow(matmul.getRhs(), 0, width * static_cast<int64_t>(chunk), width));
      }
      matmul.getResult(0).replaceAllUsesWith(
          createView(build, rows.empty() ? sum : build.cat(rows, 0), matmul.getResult(0).getType()));
    }
  }

  /// A reduce-scatter of the rows of a matmul's result.
  void chunkScatter() {
    auto matmul = findProducer<compute::MatmulOp>(shuffle.getInput());
    auto sum = findOnlyConsumer<compute::SumOp>(shuffle.getResult(0));
    if (!matmul || !(matmul.isMm() || matmul.isAddmm()) || !hasOneConsumer(matmul) || !sum || sum.getOnlyDim() != 0 ||
        sum.getInput() != shuffle.getResult(0))
      return;
    const Polynomial columns = sizesOf(matmul.getResult(0))[1];
    const Value addend = matmul.getAddend();
    if (!chooseChunks(shuffle.getInput(), columns) || (addend && sizesOf(addend) != Sizes{columns}))
      return;
    Sizes shape = withColumns(shuffle.getInput(), columns);
    shape.back() = width;
    SmallVector<Value> terms;
    for (int64_t chunk = 0; chunk < chunks; ++chunk) {
      build.setLoc(matmul.getLoc());
      const Value product =
          multiply(addend ? columnsOf(addend, chunk) : nullptr, matmul.getLhs(), columnsOf(matmul.getRhs(), chunk));
      terms.push_back(shuffleChunk(build.reshape(product, shape)));
    }
    const auto sums = llvm::map_to_vector(terms, [&](Value each) { return build.sum(each, 0); });
    sum.getResult(0).replaceAllUsesWith(
        createView(build, build.cat(sums, shape.size() - 2), sum.getResult(0).getType()));
  }

private:
  bool chooseChunks(Value whole, const Polynomial &columns) {
    const bool isLastUncut = !llvm::is_contained(shuffle.getMovedDims(), sizesOf(whole).size() - 1);
    chunks = std::min(kMaxChunks, bounds.getMaxBytes(compute::typeOf(whole)).value_or(0) / minBytes);
    while (chunks > 1 && !columns.dividedBy(chunks))
      --chunks;
    width = columns.dividedBy(std::max<int64_t>(chunks, 1)).value_or(0);
    return chunks > 1 && isLastUncut && sizesOf(whole).back().dividedBy(columns);
  }

  /// The shape of a tensor whose last dimension is whole rows, with a dimension for their columns.
  static Sizes withColumns(Value tensor, const Polynomial &columns) {
    Sizes shape = sizesOf(tensor);
    shape.back() = shape.back().dividedBy(columns).value_or(0);
    shape.push_back(columns);
    return shape;
  }

  Value columnsOf(Value tensor, int64_t chunk) {
    return build.narrow(tensor, sizesOf(tensor).size() - 1, width * chunk, width);
  }

  Value shuffleChunk(Value chunk) {
    Sizes shape = withColumns(shuffle.getResult(0), width * chunks);
    shape.back() = width;
    return compute::CallOp::create(build, build.tensorType(dtypeOf(chunk), shape), shuffle.getCallee(),
                                   shuffle.getArguments(), chunk)
        .getResult(0);
  }

  Value multiply(Value addend, Value lhs, Value rhs) {
    const Sizes shape = {sizesOf(lhs)[0], sizesOf(rhs)[1]};
    return addend ? build.call("aten.addmm", {addend, lhs, rhs}, dtypeOf(lhs), shape)
                  : build.call("aten.mm", {lhs, rhs}, dtypeOf(lhs), shape);
  }

  compute::ShuffleCallOp shuffle;
  const compute::Bounds &bounds;
  int64_t minBytes;
  partition::Emitter build;
  int64_t chunks = 1;
  /// The columns of a chunk.
  Polynomial width;
};

struct ChunkMatmulsPass : impl::ChunkMatmulsBase<ChunkMatmulsPass> {
  using Base::Base;

  void runOnOperation() override {
    // A CPU's collectives take the cores that its matmuls would run on.
    if (chunkBytes <= 0 && !targetsCuda(getOperation()))
      return;
    const compute::Bounds bounds(getOperation());
    for (auto function : getOperation().getOps<fsdp::FuncOp>()) {
      for (auto call : llvm::to_vector(function.getOps<compute::ShuffleCallOp>())) {
        MatmulChunker chunker(call, bounds, chunkBytes > 0 ? chunkBytes : kGpuChunkBytes);
        if (call.getSplit())
          chunker.chunkScatter();
        else
          chunker.chunkGather();
      }
      eraseDeadOps(function);
    }
  }
};

} // namespace
} // namespace fsdpc
