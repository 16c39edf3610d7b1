#pragma once

#include "passes/analysis/Calls.h"
#include "passes/analysis/Indexing.h"

namespace fsdpc::partition {

/// Builds calls and views whose sizes are polynomials.
class Emitter : public mlir::ImplicitLocOpBuilder {
public:
  using ImplicitLocOpBuilder::ImplicitLocOpBuilder;

  /// Without strides, the type is row-major.
  compute::TensorType tensorType(mlir::Type dtype, llvm::ArrayRef<Polynomial> sizes,
                                 llvm::ArrayRef<Polynomial> strides = {});
  mlir::Attribute size(const Polynomial &value);
  mlir::Attribute sizes(llvm::ArrayRef<Polynomial> values);
  mlir::Attribute real(double value) { return getF64FloatAttr(value); }
  mlir::Attribute dtype(mlir::Type type) { return mlir::TypeAttr::get(type); }

  /// The call's one result is row-major.
  mlir::Value call(llvm::StringRef callee, llvm::ArrayRef<CallArgument> arguments, mlir::Type dtype,
                   llvm::ArrayRef<Polynomial> shape);
  /// The result has the shape and, unless another is given, the dtype of the first argument.
  mlir::Value map(llvm::StringRef callee, llvm::ArrayRef<CallArgument> arguments, mlir::Type dtype = nullptr);
  mlir::Value cast(mlir::Value tensor, mlir::Type type);
  mlir::Value clone(mlir::Value tensor) { return map("aten.clone", {tensor}); }
  mlir::Value sum(mlir::Value tensor, size_t dim, bool keepsDim = false);
  mlir::Value cat(llvm::ArrayRef<mlir::Value> parts, size_t dim);

  /// `storage` as `seen` sees its own base.
  mlir::Value view(mlir::Value storage, const Strided &seen);
  /// The first elements of `storage`, in row-major order.
  mlir::Value reshape(mlir::Value storage, llvm::ArrayRef<Polynomial> shape);
  mlir::Value narrow(mlir::Value tensor, size_t dim, const Polynomial &first, const Polynomial &count);
  mlir::Value permute(mlir::Value tensor, llvm::ArrayRef<size_t> order);
  /// The same elements in row-major storage. They are copied only if they do not lie so already.
  mlir::Value dense(mlir::Value tensor);
};

} // namespace fsdpc::partition
