#include "passes/kernels/Overwrite.h"

#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "passes/Passes.h"
#include "passes/analysis/Aliases.h"
#include "passes/analysis/Calls.h"
#include "passes/analysis/Indexing.h"
#include "passes/kernels/Library.h"
#include "passes/kernels/Tiling.h"

using namespace mlir;

namespace fsdpc {
namespace {

/// Null for a call of anything else.
StringAttr kernelNameOf(compute::CallOp call) {
  return call.getCallee() == kKernelCallee ? dyn_cast_if_present<StringAttr>(argumentOf(call, 0)) : nullptr;
}

/// Whether a tensor shows the first elements of `storage`, in their order.
bool showsStartOf(Value tensor, Value storage) {
  const auto order = findDenseOrder(Strided(tensor));
  while (tensor && tensor != storage) {
    auto view = tensor.getDefiningOp<compute::ViewOp>();
    auto call = tensor.getDefiningOp<compute::CallOp>();
    if (view && Polynomial(view.getOffsetElements()) == 0)
      tensor = view.getSource();
    else
      tensor = call ? call.getDestination(cast<OpResult>(tensor).getResultNumber()) : nullptr;
  }
  return tensor && order && llvm::is_sorted(*order);
}

/// Whether every op takes the memref's element at the counters of the first `rank` loops.
bool followsOuterLoops(Value memref, int64_t rank) {
  return llvm::all_of(memref.getUses(), [&](OpOperand &use) {
    auto op = dyn_cast<linalg::GenericOp>(use.getOwner());
    const AffineMap map = op ? op.getMatchingIndexingMap(&use) : AffineMap();
    return map && std::cmp_equal(map.getNumResults(), rank) &&
           llvm::all_of(llvm::seq(rank), [&](int64_t loop) { return map.getResult(loop).isFunctionOfDim(loop); });
  });
}

} // namespace

bool mayOverwrite(compute::CallOp kernelCall, unsigned result, Value storage, SymbolTable &kernels) {
  const StringAttr name = kernelNameOf(kernelCall);
  auto kernel = name ? kernels.lookup<func::FuncOp>(name) : nullptr;
  if (!kernel)
    return false;
  // The kernel's last arguments are the call's inputs, and then its results.
  const auto memrefs = kernel.getArguments().take_back(kernelCall.getInputs().size() + kernelCall.getNumResults());
  const Value output = memrefs[kernelCall.getInputs().size() + result];
  const int64_t rank = cast<MemRefType>(output.getType()).getRank();
  const int64_t elementBytes = compute::typeOf(kernelCall.getResult(result)).getElementBytes();
  // The threads that sum a row's columns may be in several blocks, which cannot wait for each other.
  const std::optional<Tiling> tiling = Tiling::read(kernel);
  const bool isOrdered = !tiling || tiling->teams == 0;
  // A result that is stored in pieces does not follow the loops.
  return llvm::all_of(llvm::zip(kernelCall.getInputs(), memrefs), [&](auto pair) {
    const auto [input, memref] = pair;
    return getStorage(input) != storage ||
           (isOrdered && compute::typeOf(input).getElementBytes() == elementBytes && showsStartOf(input, storage) &&
            followsOuterLoops(memref, rank) && followsOuterLoops(output, rank));
  });
}

void markOverwrites(compute::CallOp kernelCall, SymbolTable &kernels) {
  const StringAttr name = kernelNameOf(kernelCall);
  auto original = kernels.lookup<func::FuncOp>(name);
  if (original->hasAttr(kInPlaceAttribute))
    return;
  OwningOpRef<func::FuncOp> kernel = original.clone();
  (*kernel)->setAttr(kInPlaceAttribute, UnitAttr::get(name.getContext()));
  // The elements of a row may be computed from the old value of a number that is stored for that row.
  const size_t loops = original->getAttrOfType<DenseI64ArrayAttr>(kLoopsAttribute).size();
  for (auto op : llvm::to_vector(kernel->getOps<linalg::GenericOp>()))
    if (op.getNumLoops() < loops)
      op->moveBefore(kernel->front().getTerminator());
  SmallVector<Attribute> arguments(kernelCall.getArguments().getValue());
  arguments[0] = addKernel(std::move(kernel), name.getValue().rsplit('_').first + "_", kernels);
  kernelCall.setArgumentsAttr(ArrayAttr::get(name.getContext(), arguments));
}

void eraseUnusedKernels(ModuleOp program) {
  ModuleOp kernels = findKernels(program);
  if (!kernels)
    return;
  DenseSet<Attribute> used;
  program.walk([&](Operation *op) {
    if (auto call = dyn_cast<compute::CallOp>(op))
      used.insert(kernelNameOf(call));
    else if (auto map = dyn_cast<fsdp::MapOp>(op))
      used.insert(map.getKernelAttr());
  });
  for (auto kernel : llvm::make_early_inc_range(kernels.getOps<func::FuncOp>()))
    if (!used.contains(kernel.getSymNameAttr()))
      kernel.erase();
}

} // namespace fsdpc
