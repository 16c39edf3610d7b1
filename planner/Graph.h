#pragma once

// A training step as the planner sees it: sizes, costs and dependences, at the largest batch.

#include "llvm/ADT/SmallVector.h"

#include <array>
#include <cstdint>
#include <string>
#include <vector>

namespace fsdpc::planner {

/// Where something is stored. Each tier is slower than the one before.
enum Tier : uint8_t { kDevice, kHost, kDisk, kTiers };
inline constexpr std::array<const char *, kTiers> kTierNames = {"device", "host", "disk"};

/// The parts of a segment's state that may each lie in another tier.
enum Store : uint8_t { kWeights, kGradient, kOptimizerState, kStores };

struct Places {
  std::array<Tier, kStores> tiers = {};
  /// Whether the host's processor runs the update's kernels, in place of the GPU.
  bool updatesOnHost = false;

  bool operator==(const Places &) const = default;
};

struct Work {
  enum class Kind : uint8_t { Streaming, Matmul, Attention, Update };

  Kind kind = Kind::Streaming;
  /// The size of the operands and the results.
  double bytes = 0;
  double flops = 0;
  /// Whether the arithmetic is on operands of 16 bits.
  bool isNarrow = false;
  /// The traffic of further passes over memory, which no arithmetic hides.
  double extraBytes = 0;
  /// A matmul is `count` products of a result of this size, each a sum of so many terms. All are 0 for other work.
  struct Shape {
    double rows = 0;
    double columns = 0;
    double depth = 0;
    double count = 0;
  };
  Shape shape = {};
  /// Whether it is attention with a window, documents or a part of the queries.
  bool isWindowed = false;
};

/// A collective on activations, among `members` ranks that are `stride` apart.
struct Shuffle {
  /// The size of a rank's result.
  double bytes = 0;
  int64_t members = 1;
  int64_t stride = 1;
  /// Whether each rank gets other data, and not all the same.
  bool isAllToAll = false;
};

/// Something that a function does on the compute stream.
struct Call {
  struct Read {
    int tensor = 0;
    /// The call that wrote what is read.
    int writer = 0;
  };

  std::string name;
  /// The module's path, and that of its block if it is in one.
  std::string module;
  std::string block;
  Work work;
  // The search walks these lists for every plan, so they lie in the call itself.
  llvm::SmallVector<Read, 4> reads = {};
  /// The tensors that start here. A call that adds in place only reads its tensor.
  llvm::SmallVector<int, 2> makes = {};
  /// The segments whose gathered weights the call reads, and those whose gradient buffers it touches.
  llvm::SmallVector<int, 2> weights = {};
  llvm::SmallVector<int, 2> gradients = {};
  /// The segments whose weights the call reads where they are stored.
  llvm::SmallVector<int, 2> residents = {};
  /// Whether the call is an operator, beside which a copy may read the same tensors.
  bool isOperator = true;
  bool isRepeatable = true;
  /// Whether the call is itself a repeat of one in forward.
  bool isRepeat = false;
  /// Whether no collective may be in flight during the call, which may touch the shards or a communicator.
  bool isBarrier = false;
  /// The number of the shuffle that the call starts, and of that which it waits for; or -1.
  int startsShuffle = -1;
  int awaitsShuffle = -1;

  bool shuffles() const { return startsShuffle >= 0 || awaitsShuffle >= 0; }
};

struct Segment {
  struct Parameter {
    std::vector<std::string> names;
    std::vector<int64_t> shape;
    int64_t offsetElements = 0;
    int64_t elements = 0;
  };

  std::string name;
  /// The number of elements includes the padding.
  int64_t elements = 0;
  int64_t elementBytes = 4;
  /// These sizes are the whole segment's: as it is gathered, of its gradient, and of what its update reads and writes.
  int64_t gatheredBytes = 0;
  int64_t gradientBytes = 0;
  int64_t updateBytes = 0;
  std::vector<Parameter> parameters = {};

  /// A rank's bytes of a store, and those that the end of a step reads and writes. A store that cannot move has none.
  struct Movable {
    int64_t bytes = 0;
    int64_t readBytes = 0;
    int64_t writtenBytes = 0;
  };
  std::array<Movable, kStores> movable = {};
  /// The places that the program declares so far.
  Places declared = {};
  /// The sizes above are of one slab. The ranks that hold the same part of each lie `slabStride` apart.
  int64_t slabs = 1;
  int64_t slabStride = 1;
  /// Only segments with equal numbers here can share a bucket.
  int slabAxis = 0;
};

/// A part of the function that ends a step. The parts run one after another.
struct Ending {
  enum class Kind : uint8_t { Compute, Gather, Sum };

  Kind kind = Kind::Compute;
  std::string name;
  /// The work of a collective is only the bytes of its whole tensors.
  Work work;
};

/// A rank's bytes outside the arena of `micro_batch`. A graph's footprint is that with nothing offloaded.
struct Footprint {
  int64_t weights = 0;
  /// The weights' stored copies in bf16.
  int64_t rounded = 0;
  int64_t optimizer = 0;
  int64_t gradients = 0;
  /// The model's buffers and batches.
  int64_t buffers = 0;
  int64_t runtime = 0;
  int64_t workspace = 0;
  /// The arena that the other functions need, and that of those that end a step.
  int64_t otherArena = 0;
  int64_t updateArena = 0;

  int64_t fixed() const { return weights + rounded + optimizer + gradients + buffers + runtime; }
  int64_t besideArena() const { return fixed() + workspace; }
};

/// A stored tensor that a function of the update takes. If it is offloaded, the arena holds a copy for that call.
struct StoredOperand {
  int segment = 0;
  Store store = kWeights;
  int64_t bytes = 0;
};

struct Graph {
  std::vector<Call> calls;
  std::vector<int64_t> tensorBytes;
  std::vector<Segment> segments;
  std::vector<Shuffle> shuffles;
  /// The first call of backward, or the number of calls.
  int backwardStart = 0;
  /// The call before which no reduction may start, if reductions may apply the update. Otherwise it is -1.
  int firstUpdate = -1;
  /// Whether reductions do apply the update, in the step that is planned for.
  bool updatesEarly = false;
  std::vector<Ending> endings;
  /// The stored operands of each function that the update calls.
  std::vector<std::vector<StoredOperand>> invocations;
  /// The tensors that a call overwrites in part, and that therefore stay on the device.
  std::vector<int> immovable;
  /// Whether host memory is other than the device's.
  bool isGpu = false;

  int64_t ranks = 1;
  int64_t shards = 1;
  /// A rank runs so many micro-batches in a step, each together with the other ranks of its pool.
  int64_t microBatches = 1;
  int64_t poolSize = 1;
  /// The ranks that bring micro-batches.
  int64_t busyRanks = 1;
  Footprint footprint;

  int64_t shardsOf(const Segment &segment) const { return shards / segment.slabs; }
  int64_t busyRanksInPool() const { return ((busyRanks * poolSize) + ranks - 1) / ranks; }
  bool hasReplicas() const { return ranks > shards; }
};

} // namespace fsdpc::planner
