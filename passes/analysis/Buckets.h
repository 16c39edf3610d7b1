#pragma once

#include "dialects/fsdp/Fsdp.h"

namespace fsdpc {

/// Collectives of one kind that could travel as one, in program order.
using Bucket = llvm::SmallVector<mlir::Operation *>;

/// Splits the serial collectives of one kind into runs of at most `bucketBytes`, and returns those
/// of more than one. No run spans an update or the start of backward. The planner makes the buckets of
/// all-gathers and reduce-scatters.
llvm::SmallVector<Bucket> findBuckets(fsdp::FuncOp function, llvm::function_ref<bool(mlir::Operation *)> isOfKind,
                                      int64_t bucketBytes);

/// Erases a bucket's collectives and waits. `tensors` stand in for what the waits yielded.
void replaceBucket(const Bucket &bucket, mlir::ValueRange tensors);

} // namespace fsdpc
