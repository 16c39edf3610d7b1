#pragma once

#include "passes/kernels/Fusible.h"

#include "llvm/ADT/SetVector.h"

namespace fsdpc {

/// The longest row that a GPU's block can reduce while it holds the sums of the columns in registers.
inline constexpr int64_t kMaxSummedColumns = 8192;

/// What a function's kernels may compute, and what lies in memory for them to load.
struct FusionFacts {
  const compute::Bounds &bounds;
  bool isGpu = false;
  llvm::DenseMap<mlir::Value, Fusible> fusibles = llvm::DenseMap<mlir::Value, Fusible>();
  llvm::DenseSet<mlir::Value> stored = llvm::DenseSet<mlir::Value>();

  const Fusible *find(mlir::Value tensor) const {
    const auto found = fusibles.find(tensor);
    return found != fusibles.end() ? &found->second : nullptr;
  }
  /// Whether kernels compute it where they need it.
  bool isInlined(mlir::Value tensor) const { return find(tensor) != nullptr && !stored.contains(tensor); }
};

/// One nest of loops, as a graph of the elements at one of its points.
struct Kernel {
  struct Node {
    /// A tensor, and the offset of the element in its storage.
    mlir::Value tensor;
    Linear place;
    enum class Kind : uint8_t { Load, Zero, Elementwise, Reduction } kind = Kind::Load;
    llvm::SmallVector<size_t, 2> inputs;
  };
  /// What a stored tensor has one element for. That of a column is the sum of the node's elements in it.
  enum class Scope : uint8_t { Element, Row, Column };
  struct Store {
    mlir::Value tensor;
    size_t node = 0;
    Scope scope = Scope::Element;
  };
  /// A range of columns. Where a concatenation changes from one operand to the next, another begins.
  struct Piece {
    int64_t first = 0;
    Polynomial columns;
    llvm::SmallVector<Store> stores;
  };

  /// The kernel that stores `outputs`, and also computes `members` itself though they count as stored.
  /// If there is none, `obstacle` is a tensor that it would have had to load instead, or null.
  static std::optional<Kernel> build(const FusionFacts &facts, const Sizes &loops, llvm::ArrayRef<mlir::Value> members,
                                     llvm::ArrayRef<mlir::Value> outputs, mlir::Value &obstacle);

  /// Makes one loop of two wherever every load runs on from the inner into the outer.
  void mergeLoops();

  /// Whether it reduces rows.
  bool reduces() const;
  bool stores(Scope scope) const;
  llvm::SetVector<mlir::Value> loads() const;

  Sizes loops;
  /// Each comes after its inputs.
  std::vector<Node> nodes;
  llvm::SmallVector<Piece, 1> pieces;
  /// The results of all calls that it computes.
  llvm::SetVector<mlir::Value> computed;
};

/// Adds the kernel to `kernels` unless an equal one is there, and calls it. Returns the tensors that it stores.
llvm::SmallVector<mlir::Value> writeKernel(mlir::OpBuilder &builder, Kernel kernel, const FusionFacts &facts,
                                           mlir::SymbolTable &kernels);

} // namespace fsdpc
