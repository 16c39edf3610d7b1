#pragma once

#include "dialects/compute/Bounds.h"
#include "mlir/IR/SymbolTable.h"
#include "schema/Mesh.h"

#include "dialects/fsdp/FsdpDialect.h.inc"
#include "dialects/fsdp/FsdpEnums.h.inc"

namespace fsdpc::fsdp {

/// What a rule gets or sets.
struct Place {
  Slot slot = Slot::Weights;
  llvm::StringRef key = {};
  uint64_t member = 0;
  /// Of a setting that is not the member's.
  std::optional<uint64_t> group = std::nullopt;

  /// A tensor's name in `fsdp.map` and `fsdp.delegate`, such as "weights" or "state/KEY".
  std::string name() const;
  static std::optional<Place> parse(llvm::StringRef name, uint64_t member);
  bool operator<(const Place &other) const {
    return std::tie(slot, key, member, group) < std::tie(other.slot, other.key, other.member, other.group);
  }
};

inline constexpr Modes kAllModes = Modes::Early | Modes::Only | Modes::First | Modes::Middle | Modes::Last;
/// The modes in which gradient shards are overwritten.
inline constexpr Modes kStartingModes = Modes::Only | Modes::First;

/// The mesh's axes.
inline constexpr llvm::StringLiteral kReplicaAxis = "replica";
inline constexpr llvm::StringLiteral kShardAxis = "shard";
inline constexpr llvm::StringLiteral kExpertAxis = "expert";
inline constexpr llvm::StringLiteral kContextAxis = "context";
inline constexpr llvm::StringLiteral kTensorAxis = "tensor";
/// Empty for a name that is none of those.
std::optional<schema::Axis> axisNamed(llvm::StringRef name);

/// A split is a size and an offset or, for a tensor in slabs, those and a slab's elements, its axis's stride and the
/// number of slabs. `schema::Split` has their meaning.
inline constexpr size_t kFlatSplit = 2;
inline constexpr size_t kSlabSplit = 5;
inline bool isSplit(llvm::ArrayRef<int64_t> split) {
  return (split.size() == kFlatSplit || (split.size() == kSlabSplit && split[3] > 0 && split[4] > 0)) &&
         *llvm::min_element(split) >= 0;
}

/// The ranks along some axes: `size` of them. The last of those axes has the `stride`.
struct ProcessGroup {
  int64_t stride = 1;
  int64_t size = 1;
  /// The axes, as a set of `schema::bitOf`.
  int64_t axes = 0;
};

/// The collectives of one communicator must come in the same order on all ranks. Those of two may run at once.
enum class Communicator : uint8_t { None, Gathers, Reductions };

/// A part of the sharded state: a slot of a segment, of a parameter or of a state.
struct Stored {
  Slot slot = Slot::Weights;
  mlir::FlatSymbolRefAttr tensor;

  bool operator==(const Stored &other) const { return slot == other.slot && tensor == other.tensor; }
  /// Whether it is what forward and backward read, and what an update writes.
  bool isWeights() const { return slot == Slot::Weights || slot == Slot::Rounded; }
};

// These three serve the ops' methods of `Asynchronous`.
class Transfer;
/// The op's mnemonic, with hyphens.
std::string getDefaultLabel(mlir::Operation *op);
/// Tensors whose size depends on the batch count as empty.
int64_t countBytes(mlir::TypeRange tensors);
int64_t countMovedBytes(Transfer op);

} // namespace fsdpc::fsdp

#include "dialects/fsdp/FsdpInterfaces.h.inc"
#define GET_TYPEDEF_CLASSES
#include "dialects/fsdp/FsdpTypes.h.inc"
#define GET_OP_CLASSES
#include "dialects/fsdp/FsdpOps.h.inc"

namespace fsdpc::fsdp {

/// The newest version of the exported format. Every older one is read too.
inline constexpr int64_t kFormatVersion = 4;

/// Of gradients and optimizer state: the weights' type, with 16-bit floats widened to f32.
compute::TensorType getGradientType(compute::TensorType weights);

/// One of an optimizer's groups.
struct Group {
  llvm::StringRef algorithm;
  mlir::DictionaryAttr settings;
};
/// By their numbers.
llvm::SmallVector<Group> getGroups(mlir::ModuleOp module);

/// The tensors that an `fsdp.map` or an `fsdp.delegate` reads, or writes. Only in an invalid op is any of them empty.
llvm::SmallVector<std::optional<Place>> getMovedPlaces(mlir::Operation *op, bool isWritten);

/// Checks that every size in the block is bounded, and that each view stays inside its source.
mlir::LogicalResult verifyInsideBounds(mlir::Block &body, const compute::Bounds &bounds);
/// Checks a function's `fsdp.invoke` ops against their callees.
mlir::LogicalResult verifyInvocations(FuncOp function);

/// The type of this rank's shard of a padded segment, in one of its slots.
compute::TensorType getShardType(SegmentOp segment, Slot slot);

/// The segment of which `whole` is a buffer or the resident copy, or null.
mlir::FlatSymbolRefAttr getSegmentOf(mlir::Value whole);

/// The two functions into which `micro_batch` may be split.
inline constexpr llvm::StringLiteral kForward = "forward";
inline constexpr llvm::StringLiteral kBackward = "backward";
/// The same for a module call, which may have no backward.
inline constexpr llvm::StringLiteral kCallForward = "call_forward";
inline constexpr llvm::StringLiteral kCallBackward = "call_backward";

/// The functions that the runtime may call, which are those that no other invokes.
llvm::SmallVector<FuncOp> findEntryFunctions(mlir::ModuleOp module);
/// The function of a name in a variant, as `FuncOp::getVariant` gives it; or null.
FuncOp findFunction(mlir::ModuleOp module, llvm::StringRef name, std::pair<Precision, bool> variant);
/// The first precision in which the module holds a step, or fp32. A program has only one.
Precision getDefaultPrecision(mlir::ModuleOp module);
/// As options and reports spell it, such as "bf16-params".
llvm::StringRef nameOf(Precision precision);
/// The precision of that name or, for "", the module's default.
std::optional<Precision> choosePrecision(mlir::ModuleOp module, llvm::StringRef name);

/// The module's first op of a kind, or null.
template <typename OpT> OpT findDeclaration(mlir::ModuleOp module) {
  auto ops = module.getOps<OpT>();
  return ops.empty() ? OpT() : *ops.begin();
}

} // namespace fsdpc::fsdp
