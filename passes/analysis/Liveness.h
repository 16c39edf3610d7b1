#pragma once

#include "dialects/fsdp/Fsdp.h"

namespace fsdpc {

/// A range of the arena, and when some stream may touch it.
struct Buffer {
  mlir::Value tensor;
  /// The op whose `offsets` place it, and which of them does.
  mlir::Operation *owner = nullptr;
  unsigned slot = 0;
  int64_t bytes = 0;
  /// Positions in the function, both inclusive. A collective holds its buffers until its wait.
  int64_t first = 0;
  int64_t last = 0;

  bool isLiveWith(const Buffer &other) const { return first <= other.last && other.first <= last; }
};

/// The buffers of a straight-line function, in the order in which they come alive.
llvm::SmallVector<Buffer, 0> findBuffers(fsdp::FuncOp function);

/// How many offsets an op's `offsets` hold, or 0 if it provides no storage.
unsigned countSlots(mlir::Operation *op);

/// The planned offset of one of an op's slots, or -1 if it has none.
int64_t getOffset(mlir::Operation *owner, unsigned slot);
void setOffsets(mlir::Operation *owner, llvm::ArrayRef<int64_t> offsets);

} // namespace fsdpc
