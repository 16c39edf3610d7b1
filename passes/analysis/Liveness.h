#pragma once

#include "dialects/fsdp/Fsdp.h"
#include "planner/Placement.h"

namespace fsdpc {

/// A range of the arena. Its times are positions in the function, and an asynchronous op holds its buffers until its
/// wait.
struct Buffer : planner::Lifetime {
  /// The op whose `offsets` place it, and which of them does.
  mlir::Operation *owner = nullptr;
  unsigned slot = 0;
};

/// The buffers of a straight-line function in one space, in the order in which they come alive.
llvm::SmallVector<Buffer, 0> findBuffers(fsdp::FuncOp function, fsdp::Space space = fsdp::Space::Device);
/// The size of a planned module's arena in the host's memory or on the disk.
int64_t findSpilledBytes(mlir::ModuleOp module, fsdp::Space space);

/// In the order of the buffers.
planner::Placement placeBuffers(llvm::ArrayRef<Buffer> buffers);

/// The largest arena among the functions that a function invokes, which lies above its own buffers.
int64_t findCalleeBytes(fsdp::FuncOp function, const llvm::StringMap<int64_t> &arenaBytes);

/// Where what a module keeps across micro-batches ends in its planned arena.
int64_t findKeptBytes(mlir::ModuleOp module);

/// How many offsets an op's `offsets` hold, or 0 if it provides no storage.
unsigned countSlots(mlir::Operation *op);

/// The planned offset of one of an op's slots, or -1 if it has none.
int64_t getOffset(mlir::Operation *owner, unsigned slot);
void setOffsets(mlir::Operation *owner, llvm::ArrayRef<int64_t> offsets);

} // namespace fsdpc
