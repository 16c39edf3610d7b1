#include "passes/analysis/SegmentBuckets.h"

#include "passes/analysis/Aliases.h"

using namespace mlir;

namespace fsdpc {
namespace {

using fsdp::Modes;

/// Builds collectives and copies on one stream, each after the one before.
class ChainBuilder {
public:
  /// The segments of a bucket all have the slabs of the `first`.
  ChainBuilder(OpBuilder &builder, Location loc, fsdp::MeshOp mesh, fsdp::SegmentOp first, fsdp::Stream stream)
      : builder(builder), loc(loc), stream(stream), type(fsdp::PendingType::get(builder.getContext(), {})),
        shardAxes(mesh.getStateAxes(first.getSlabAxisAttr())) {}

  Value read(fsdp::SegmentOp segment, fsdp::Slot slot) {
    return fsdp::ReadOp::create(builder, loc, fsdp::getShardType(segment, slot), slot, segment.getSymName())
        .getResult();
  }

  Value ownPlace(Value whole, Type shard) {
    return fsdp::ShardViewOp::create(builder, loc, shard, whole, shardAxes).getResult();
  }

  void copy(ValueRange sources, ValueRange targets, Modes when, Modes adding = Modes::None) {
    if (!sources.empty())
      pending = fsdp::CopyOp::create(builder, loc, type, sources, targets, unless(Modes::None, adding),
                                     unless(fsdp::kAllModes, when), pending, stream);
  }

  void allGather(ValueRange sources, ValueRange targets, Modes when) {
    pending = fsdp::AllGatherOp::create(builder, loc, type, sources, targets, shardAxes, unless(fsdp::kAllModes, when),
                                        pending, stream);
  }

  void reduceScatter(ValueRange sources, ValueRange targets, Modes when, Modes adding, bool updates) {
    pending =
        fsdp::ReduceScatterOp::create(builder, loc, type, sources, targets, shardAxes, unless(Modes::None, adding),
                                      updates, unless(fsdp::kAllModes, when), pending, stream);
  }

  void sumOverReplicas(ValueRange shards, Modes when) {
    pending =
        fsdp::AllReduceInPlaceOp::create(builder, loc, type, shards, builder.getStrArrayAttr({fsdp::kReplicaAxis}),
                                         unless(fsdp::kAllModes, when), pending, stream);
  }

  Value pending;

private:
  /// An op leaves out the modes that are its default.
  fsdp::ModesAttr unless(Modes byDefault, Modes modes) const {
    return modes == byDefault ? nullptr : fsdp::ModesAttr::get(builder.getContext(), modes);
  }

  OpBuilder &builder;
  Location loc;
  fsdp::Stream stream;
  Type type;
  ArrayAttr shardAxes;
};

/// Whether a tensor is a segment's stored state, or lies in a buffer for one.
bool belongsToSegment(Value tensor) { return findStored(tensor) || fsdp::getSegmentOf(getStorage(tensor)); }

template <typename BufferT> bool areAll(ValueRange tensors) {
  return llvm::all_of(tensors, [](Value tensor) { return tensor.getDefiningOp<BufferT>() != nullptr; });
}

bool areKept(ValueRange buffers) {
  return llvm::all_of(buffers, [](Value buffer) { return buffer.getDefiningOp<fsdp::SegmentBuffer>().getKept(); });
}

} // namespace

GatheredBucket createBucketGather(OpBuilder &builder, Location loc, fsdp::MeshOp mesh,
                                  ArrayRef<fsdp::SegmentOp> segments, TypeRange types, BucketOptions options) {
  ChainBuilder chain(builder, loc, mesh, segments.front(), options.stream);
  SmallVector<Value> sent;
  SmallVector<Value> buffers;
  SmallVector<Value> stored;
  SmallVector<Value> places;
  for (auto [declaration, type] : llvm::zip_equal(segments, types)) {
    fsdp::SegmentOp segment = declaration;
    const bool isNarrowed = type != segment.getType();
    sent.push_back(chain.read(segment, isNarrowed && segment.getRounded() ? fsdp::Slot::Rounded : fsdp::Slot::Weights));
    buffers.push_back(fsdp::WeightBufferOp::create(builder, loc, type, segment.getSymName(), options.isOnce, nullptr));
    if ((isNarrowed && !segment.getRounded()) || segment.getWeightsIn() != fsdp::Space::Device) {
      places.push_back(chain.ownPlace(
          buffers.back(), fsdp::getShardType(segment, isNarrowed ? fsdp::Slot::Rounded : fsdp::Slot::Weights)));
      stored.push_back(std::exchange(sent.back(), places.back()));
    }
  }
  const Modes when = options.isOnce ? Modes::Early | Modes::Only | Modes::First : fsdp::kAllModes;
  chain.copy(stored, places, when);
  chain.allGather(sent, buffers, when);
  return {chain.pending, buffers};
}

Value createBucketReduction(OpBuilder &builder, Location loc, fsdp::MeshOp mesh, ArrayRef<fsdp::SegmentOp> segments,
                            ValueRange buffers, BucketOptions options, bool updates) {
  ChainBuilder chain(builder, loc, mesh, segments.front(), options.stream);
  SmallVector<Value> shards;
  SmallVector<Value> accumulators;
  for (auto [segment, buffer] : llvm::zip_equal(segments, buffers)) {
    shards.push_back(chain.read(segment, fsdp::Slot::Gradient));
    if (options.isOnce)
      accumulators.push_back(fsdp::GradientBufferOp::create(builder, loc, buffer.getType(),
                                                            fsdp::SegmentOp(segment).getSymName(), true, nullptr));
  }
  const Modes later = Modes::Middle | Modes::Last;
  if (fsdp::SegmentOp(segments.front()).getGradientIn() != fsdp::Space::Device) {
    const auto places = llvm::map_to_vector(llvm::zip_equal(buffers, shards), [&](const auto &pair) {
      return chain.ownPlace(std::get<0>(pair), std::get<1>(pair).getType());
    });
    const Modes storing = updates ? bitEnumClear(fsdp::kAllModes, Modes::Early) : fsdp::kAllModes;
    if (updates)
      chain.reduceScatter(buffers, shards, Modes::Early, Modes::None, updates);
    chain.reduceScatter(buffers, places, storing, Modes::None, /*updates=*/false);
    chain.copy(shards, places, later, later);
    if (mesh.hasReplicas())
      chain.sumOverReplicas(places, Modes::Only | Modes::Last);
    chain.copy(places, shards, storing);
    return chain.pending;
  }
  if (options.isOnce) {
    chain.reduceScatter(buffers, shards, Modes::Early | Modes::Only, Modes::None, updates);
    chain.copy(buffers, accumulators, Modes::First | later, later);
    chain.reduceScatter(accumulators, shards, Modes::Last, Modes::None, /*updates=*/false);
  } else {
    chain.reduceScatter(buffers, shards, fsdp::kAllModes, later, updates);
  }
  if (mesh.hasReplicas())
    chain.sumOverReplicas(shards, Modes::Only | Modes::Last);
  return chain.pending;
}

Value createResidentRefresh(OpBuilder &builder, Location loc, fsdp::MeshOp mesh, ArrayRef<fsdp::SegmentOp> segments) {
  ChainBuilder chain(builder, loc, mesh, segments.front(), fsdp::Stream::Compute);
  SmallVector<Value> shards;
  SmallVector<Value> wholes;
  SmallVector<Value> unrounded;
  SmallVector<Value> rounded;
  for (fsdp::SegmentOp segment : segments) {
    const compute::TensorType type = segment.getType();
    shards.push_back(chain.read(segment, fsdp::Slot::Weights));
    wholes.push_back(fsdp::ResidentOp::create(builder, loc, type, fsdp::Slot::Weights, segment.getSymName()));
    if (segment.getRounded()) {
      unrounded.push_back(wholes.back());
      rounded.push_back(fsdp::ResidentOp::create(builder, loc, type.withElementType(builder.getBF16Type()),
                                                 fsdp::Slot::Rounded, segment.getSymName()));
    }
  }
  chain.allGather(shards, wholes, fsdp::kAllModes);
  chain.copy(unrounded, rounded, fsdp::kAllModes);
  return chain.pending;
}

std::optional<SegmentBucket> matchBucket(fsdp::Asynchronous op) {
  std::optional<SegmentBucket> bucket;
  Modes reducing = Modes::None;
  for (fsdp::Asynchronous link : getChain(op)) {
    if (!isa<fsdp::AllGatherOp, fsdp::ReduceScatterOp, fsdp::AllReduceInPlaceOp, fsdp::CopyOp>(link.getOperation()))
      return std::nullopt;
    auto transfer = cast<fsdp::Transfer>(link.getOperation());
    if (!llvm::all_of(transfer.getSources(), belongsToSegment) ||
        !llvm::all_of(transfer.getTargets(), belongsToSegment))
      return std::nullopt;
    if (isa<fsdp::AllGatherOp>(link.getOperation()) && areAll<fsdp::WeightBufferOp>(transfer.getTargets())) {
      if (bucket)
        return std::nullopt;
      bucket = SegmentBucket{true, {link.getStream(), areKept(transfer.getTargets())}, transfer.getTargets()};
    } else if (isa<fsdp::ReduceScatterOp>(link.getOperation()) &&
               areAll<fsdp::GradientBufferOp>(transfer.getSources())) {
      // A reduction may be followed by that of the accumulators, or by one of the same buffers in other modes.
      const bool isOnce = areKept(transfer.getSources());
      const bool isAlternative = bucket && llvm::equal(bucket->buffers, transfer.getSources()) &&
                                 !bitEnumContainsAny(reducing, link.getModes());
      reducing = reducing | link.getModes();
      if ((isOnce != bucket.has_value() && !isAlternative) || (bucket && bucket->isGather))
        return std::nullopt;
      if (!bucket)
        bucket = SegmentBucket{false, {link.getStream()}, transfer.getSources()};
      bucket->options.isOnce = isOnce;
    }
  }
  return bucket;
}

} // namespace fsdpc
