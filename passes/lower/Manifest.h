#pragma once

#include "dialects/fsdp/Fsdp.h"

#include "llvm/ADT/SetVector.h"
#include "llvm/Support/JSON.h"

namespace fsdpc {

/// Builds the JSON that tells the runtime what a program's numbers stand for.
///
/// A size in it is a constant, or -1 - n for entry n of the table of sizes. That table starts with
/// the batch dimensions.
class Manifest {
public:
  Manifest(mlir::ModuleOp module, int64_t firstStep, llvm::StringRef cpuArch);

  /// The number of a parameter, buffer or segment.
  int64_t numberOf(mlir::FlatSymbolRefAttr symbol) const { return symbolNumbers.lookup(symbol.getAttr()); }
  int64_t numberOfInput(mlir::StringAttr key) const { return inputNumbers.lookup(key); }

  /// These return the number of what they add.
  int64_t addSite(compute::CallOp call);
  int64_t addSize(mlir::AffineExpr size);
  int64_t addReport(llvm::StringRef name);
  int64_t addTally() { return tallies++; }

  llvm::ArrayRef<mlir::AffineExpr> getSizes() const { return sizes.getArrayRef(); }
  llvm::ArrayRef<llvm::StringRef> getKernels() const { return kernels; }
  const std::string &getConstants() const { return constants; }

  /// Call once, after the last addition.
  std::string finish();

private:
  void describeStorage(mlir::ModuleOp module);
  void describeTables(mlir::ModuleOp module);
  int64_t encodeSize(mlir::AffineExpr size);
  llvm::json::Array encodeSizes(llvm::ArrayRef<mlir::AffineExpr> list);
  llvm::json::Value encodeArgument(mlir::Attribute argument);
  llvm::json::Array encodeTypes(mlir::TypeRange list);

  llvm::json::Object root;
  llvm::json::Array sites;
  llvm::json::Array types;
  llvm::json::Array reports;
  int64_t tallies = 0;
  std::string constants;
  llvm::SmallVector<llvm::StringRef> kernels;
  llvm::SetVector<mlir::AffineExpr> sizes;
  llvm::DenseMap<mlir::Type, int64_t> typeNumbers;
  llvm::DenseMap<mlir::StringAttr, int64_t> symbolNumbers;
  llvm::DenseMap<mlir::StringAttr, int64_t> inputNumbers;
};

} // namespace fsdpc
