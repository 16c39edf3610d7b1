#pragma once

// The functions that a placed `RuleGraph` becomes. All its applications share them.

#include "passes/shard/rules/RuleGraph.h"

namespace fsdpc::rules {

/// What an argument of a stage stands for.
struct Port {
  enum class Kind : uint8_t {
    /// An argument of the graph.
    Argument,
    /// Weights, a gradient or state.
    Stored,
    /// A tensor that every rank has computed, for later stages.
    Kept,
    /// The two sides of an all-reduce, of a gather, and of a scatter.
    Partial,
    Reduced,
    GatheredPart,
    GatheredWhole,
    ScatteredWhole,
    ScatteredPart,
    /// The far side of a scatter that gives each rank the whole.
    Broadcast,
  };

  Kind kind = Kind::Argument;
  /// In the graph.
  mlir::Value tensor;
  /// Only if the argument is a part.
  std::optional<Domain> domain = std::nullopt;

  bool operator==(const Port &) const = default;
};

struct Stage {
  Placement placement;
  fsdp::FuncOp function;
  llvm::SmallVector<Port, 0> ports;
};

/// Inserts the functions before `next`, in the order in which they run. `maxBlocks` bounds the parts of a domain.
std::vector<Stage> writeStages(const RuleGraph &graph, llvm::StringRef name, fsdp::FuncOp next,
                               llvm::function_ref<int64_t(const Domain &)> maxBlocks);

} // namespace fsdpc::rules
