#pragma once

// A rule's work on tensors, and where and when each of its calls runs.

#include "passes/analysis/Layout.h"

namespace fsdpc::rules {

enum class Site : uint8_t {
  /// Each rank computes the whole tensor.
  Everywhere,
  /// Each rank computes its part.
  Part,
  /// One rank computes the whole tensor.
  Owner,
};

/// Tensors whose parts lie on the same ranks. Each has an element for each of the domain's, or for each of its blocks.
struct Domain {
  /// The member whose split they follow. Without one, they are split evenly.
  std::optional<uint64_t> member = std::nullopt;
  int64_t elements = 0;
  int64_t blockElements = 1;

  int64_t blocks() const { return elements / blockElements; }
  auto operator<=>(const Domain &) const = default;
};

struct Placement {
  Site site = Site::Everywhere;
  /// Only for `Site::Part`.
  Domain domain = {};
  /// Collectives separate one phase from the next.
  int phase = 0;
};

/// How an operand shows its storage to a row-major result.
enum class Access : uint8_t { Same, PerBlock, Scalar, Other };
Access accessOf(mlir::Value operand, llvm::ArrayRef<int64_t> resultShape, int64_t blockElements);
mlir::Value createBroadcast(mlir::OpBuilder &builder, mlir::Value tensor, llvm::ArrayRef<int64_t> shape);

inline constexpr llvm::StringLiteral kExpandPart = "fsdpc.expand_part";
/// Its arguments are (part, first element, shape, dimensions, "sum" or "amax"). An all-reduce completes its result.
inline constexpr llvm::StringLiteral kReducePart = "fsdpc.reduce_part";

/// A copy of a rule without its host's ops. It scales the gradients, and sets the old values if the step is skipped.
struct RuleGraph {
  /// Those of its block.
  enum Argument : uint8_t { kNumbers, kScaleF32, kScaleF64, kSkip };

  explicit RuleGraph(fsdp::RuleOp original);
  mlir::Block &body() const { return *rule.get().getBody(); }
  /// The one `fsdp.get` of what a set writes.
  mlir::Value oldValueOf(fsdp::SetOp set) const { return gets.at(set.getPlace()); }
  /// That of the op which computes a tensor's storage.
  Placement placementOf(mlir::Value tensor) const;

  /// Places every op as suits this application, and inserts what takes values from one site to another.
  void place(const Layout &layout, mlir::SymbolTable &symbols, mlir::ArrayAttr members);

  mlir::OwningOpRef<fsdp::RuleOp> rule;
  std::map<fsdp::Place, mlir::Value> gets;
  /// Of gets, calls and sets.
  llvm::DenseMap<mlir::Operation *, Placement> placements;
  /// All of an owner's work lies in this phase.
  std::optional<int> ownerPhase;
  int lastPhase = 0;
};

} // namespace fsdpc::rules
