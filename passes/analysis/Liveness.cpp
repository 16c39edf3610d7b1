#include "passes/analysis/Liveness.h"

#include "dialects/compute/Bounds.h"
#include "passes/analysis/Aliases.h"
#include "schema/Spaces.h"

using namespace mlir;

namespace fsdpc {
namespace {

constexpr StringLiteral kOffsets = "offsets";

/// The tensors that an op provides storage for. An asynchronous op's appear at its wait.
ValueRange getProvided(Operation *op) {
  if (op->hasTrait<trait::Allocates>())
    return op->getResults();
  auto wait = isa<fsdp::Asynchronous>(op) ? getWait(op) : fsdp::WaitOp();
  return wait && wait.getPending() == op->getResult(0) ? ValueRange(wait.getValues()) : ValueRange();
}

bool isKept(Operation *op) {
  auto buffer = dyn_cast<fsdp::SegmentBuffer>(op);
  return buffer && buffer.getKept();
}

/// Whether an op only names memory, and so shares its position with the next op. The weight buffers of a bucket thus
/// come alive together, as the planner assumes.
bool takesNoTime(Operation *op) { return isView(op) || isa<fsdp::Address, fsdp::WeightBufferOp>(op); }

} // namespace

unsigned countSlots(Operation *op) { return getProvided(op).size(); }

SmallVector<Buffer, 0> findBuffers(fsdp::FuncOp function, fsdp::Space space) {
  const compute::Bounds bounds = function.getBounds();
  DenseMap<Operation *, int64_t> positions;
  for (int64_t position = 0; Operation &op : *function.getBody())
    positions[&op] = takesNoTime(&op) ? position : position++;

  // The caller provides the storage of results.
  DenseSet<Value> returned;
  returned.insert_range(llvm::map_range(function.getReturned(), getStorage));

  SmallVector<Buffer, 0> buffers;
  DenseMap<Value, size_t> bufferOf;
  for (Operation &op : *function.getBody()) {
    auto wait = isa<fsdp::Asynchronous>(op) ? getWait(&op) : fsdp::WaitOp();
    const int64_t end = positions.lookup(wait ? wait : &op);
    for (auto [slot, tensor] : llvm::enumerate(getProvided(&op))) {
      auto scratch = dyn_cast<fsdp::ScratchOp>(op);
      if (getStorage(tensor) != tensor || returned.contains(tensor) ||
          (scratch ? scratch.getSpace() : fsdp::Space::Device) != space)
        continue;
      bufferOf.try_emplace(tensor, buffers.size());
      const int64_t exact = bounds.getMaxBytes(compute::typeOf(tensor)).value_or(0);
      const int64_t bytes = space == fsdp::Space::Device ? exact : schema::alignedToPage(exact);
      const planner::Lifetime always{bytes, 0, positions.size(), true};
      buffers.push_back(
          {isKept(&op) || (scratch && scratch.getExclusive()) ? always : planner::Lifetime{bytes, positions[&op], end},
           &op, static_cast<unsigned>(slot)});
    }
    if (isView(&op))
      continue;
    op.walk([&](Operation *user) {
      for (const Value operand : user->getOperands())
        if (auto found = bufferOf.find(getStorage(operand)); found != bufferOf.end())
          buffers[found->second].last = std::max(buffers[found->second].last, end);
    });
  }
  llvm::stable_sort(buffers, [](const Buffer &a, const Buffer &b) { return a.first < b.first; });
  return buffers;
}

planner::Placement placeBuffers(ArrayRef<Buffer> buffers) {
  return planner::place(std::vector<planner::Lifetime>(buffers.begin(), buffers.end()));
}

int64_t findCalleeBytes(fsdp::FuncOp function, const llvm::StringMap<int64_t> &arenaBytes) {
  int64_t bytes = 0;
  for (auto invoke : function.getOps<fsdp::InvokeOp>())
    bytes = std::max(bytes, arenaBytes.lookup(invoke.getCallee()));
  return bytes;
}

int64_t findSpilledBytes(ModuleOp module, fsdp::Space space) {
  int64_t end = 0;
  for (auto function : module.getOps<fsdp::FuncOp>())
    if (!function.getOps<fsdp::ScratchOp>().empty())
      for (const Buffer &buffer : findBuffers(function, space))
        end = std::max(end, getOffset(buffer.owner, buffer.slot) + buffer.bytes);
  return end;
}

int64_t findKeptBytes(ModuleOp module) {
  int64_t end = 0;
  for (auto function : module.getOps<fsdp::FuncOp>())
    if (llvm::any_of(*function.getBody(), [](Operation &op) { return isKept(&op); }))
      for (const Buffer &buffer : findBuffers(function))
        end = std::max(end, buffer.isKept ? planner::aligned(getOffset(buffer.owner, buffer.slot) + buffer.bytes) : 0);
  return end;
}

int64_t getOffset(Operation *owner, unsigned slot) {
  auto offsets = owner->getAttrOfType<DenseI64ArrayAttr>(kOffsets);
  return offsets && slot < offsets.size() ? offsets[slot] : -1;
}

void setOffsets(Operation *owner, ArrayRef<int64_t> offsets) {
  owner->setAttr(kOffsets, DenseI64ArrayAttr::get(owner->getContext(), offsets));
}

} // namespace fsdpc
