#pragma once

// The ops that gather the weights of a bucket of segments, or reduce their gradients. The passes that insert them and
// the scheduler that moves them all build and recognise them here.

#include "dialects/fsdp/Fsdp.h"

namespace fsdpc {

struct BucketOptions {
  fsdp::Stream stream = fsdp::Stream::Compute;
  /// Whether the bucket travels once in a step, and not in each micro-batch.
  bool isOnce = false;
};

struct GatheredBucket {
  mlir::Value pending;
  llvm::SmallVector<mlir::Value> buffers;
};

/// Provides a weight buffer of each type, and starts to fill it. A segment that is gathered as bf16 sends its rounded
/// copy. If it has none, or its weights are offloaded, the rank first copies its shard into its own place in the
/// buffer.
GatheredBucket createBucketGather(mlir::OpBuilder &builder, mlir::Location loc, fsdp::MeshOp mesh,
                                  llvm::ArrayRef<fsdp::SegmentOp> segments, mlir::TypeRange types,
                                  BucketOptions options = {});

/// Starts to sum the segments' gradient buffers into their gradient shards, and returns the pending value. A step's
/// last micro-batch also sums the shards over the replicas. With `updates`, the mode `early` applies the update.
///
/// Either all of the shards are offloaded or none is. The sums of offloaded ones are completed in the rank's own place
/// in the buffers, and then copied out.
mlir::Value createBucketReduction(mlir::OpBuilder &builder, mlir::Location loc, fsdp::MeshOp mesh,
                                  llvm::ArrayRef<fsdp::SegmentOp> segments, mlir::ValueRange buffers,
                                  BucketOptions options = {}, bool updates = false);

/// Starts to bring the other ranks' shards into resident weights, and to renew their rounded copies.
mlir::Value createResidentRefresh(mlir::OpBuilder &builder, mlir::Location loc, fsdp::MeshOp mesh,
                                  llvm::ArrayRef<fsdp::SegmentOp> segments);

/// What `createBucketGather` or `createBucketReduction` was asked for.
struct SegmentBucket {
  bool isGather = true;
  BucketOptions options;
  /// The weight buffers that are filled, or the gradient buffers that are reduced.
  llvm::SmallVector<mlir::Value> buffers;
};

/// The bucket that an op and those that share its wait stand for. It is empty if they do anything else.
std::optional<SegmentBucket> matchBucket(fsdp::Asynchronous op);

} // namespace fsdpc
