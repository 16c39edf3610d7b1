#pragma once

#include "dialects/fsdp/Fsdp.h"
#include "llvm/ADT/SetVector.h"

namespace fsdpc {

/// Marks a kernel that fsdpc/update_abi.h describes. Its arguments are the gradient's scale, the rule's numbers and
/// its tensors. It computes what is the same for all elements, and then has one `linalg.generic`, whose last output
/// sums the squares of the scaled gradient.
inline constexpr llvm::StringLiteral kUpdateAttribute = "fsdp.update";

/// A rule in which each new element depends only on the old elements in its place, and on numbers.
struct ElementwiseRule {
  struct Tensor {
    /// As in `fsdp.map`.
    std::string name;
    mlir::Type dtype;
    bool isRead = false;
  };

  /// `program` has the rule's parameters and constants. Empty for any other rule, and for one that sets no tensor.
  static std::optional<ElementwiseRule> of(fsdp::RuleOp rule, const mlir::SymbolTable &program);

  /// Adds the rule's kernel to `kernels` unless an equal one is there, and returns its name.
  mlir::StringAttr writeKernel(const mlir::SymbolTable &program, bool isGpu, mlir::SymbolTable &kernels) const;

  /// The ops with tensor results that the sets depend on, in their order.
  llvm::SmallVector<mlir::Operation *> ops;
  llvm::SmallVector<fsdp::SetOp> sets;
  /// The host's numbers that those ops upload.
  llvm::SetVector<mlir::Value> numbers;
  /// In the order of `MapOp::getTensors`.
  llvm::SmallVector<Tensor> tensors;
};

} // namespace fsdpc
