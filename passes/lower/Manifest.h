#pragma once

#include "dialects/fsdp/Fsdp.h"
#include "schema/Manifest.h"

#include "llvm/ADT/SetVector.h"

namespace fsdpc {

/// Fills the `schema::Manifest` that tells the runtime what a program's numbers stand for.
class Manifest {
public:
  Manifest(mlir::ModuleOp module, int64_t firstStep, llvm::StringRef cpuArch);

  /// The number of a parameter, buffer, segment or state.
  int64_t numberOf(mlir::FlatSymbolRefAttr symbol) const { return symbolNumbers.lookup(symbol.getAttr()); }
  bool isSegment(mlir::FlatSymbolRefAttr symbol) const { return segmentNames.contains(symbol.getAttr()); }
  /// The `fsdpc_slot` of weights, of a gradient or of a rounded copy.
  static int64_t numberOf(fsdp::Slot slot);
  static schema::Dtype dtypeOf(mlir::Type elementType);
  /// `split` is as ops list it, or empty for a tensor that is whole.
  static schema::Split splitOf(int64_t elements, llvm::ArrayRef<int64_t> split);
  int64_t numberOfInput(mlir::StringAttr key) const { return inputNumbers.lookup(key); }

  /// These return the number of what they add.
  int64_t addSite(compute::CallOp call, bool servesOthers);
  int64_t addSize(mlir::AffineExpr size);
  int64_t addReport(llvm::StringRef name);
  int64_t addAccumulator() { return root.accumulatorCount++; }
  schema::RuleInfo &addRule() { return root.rules.emplace_back(); }
  size_t countRules() const { return root.rules.size(); }
  /// Notes that the code does one thing in these modes, and another in the rest.
  void addModeSet(fsdp::Modes modes);
  /// A parameter's number and its `fsdpc_slot`, for the symbol of a parameter or of a state.
  std::pair<int64_t, int64_t> locate(mlir::FlatSymbolRefAttr tensor, fsdp::Slot slot) const;

  llvm::ArrayRef<mlir::AffineExpr> getSizes() const { return sizes; }
  llvm::ArrayRef<llvm::StringRef> getKernels() const { return kernels; }
  const std::string &getConstants() const { return constants; }

  /// The JSON. Call it after the last addition.
  std::string finish();

private:
  void describeStorage(mlir::ModuleOp module);
  void describeFunction(fsdp::FuncOp function);
  schema::Size encodeSize(mlir::AffineExpr size);
  std::vector<schema::Size> encodeSizes(llvm::ArrayRef<mlir::AffineExpr> list);
  std::optional<schema::Size> encodeCondition(compute::SizeAttr condition);
  schema::Argument encodeArgument(mlir::Attribute argument);
  std::vector<schema::Argument> encodeArguments(mlir::ArrayAttr list);
  std::vector<size_t> encodeTypes(mlir::TypeRange list);

  schema::Manifest root;
  std::string constants;
  llvm::SmallVector<llvm::StringRef> kernels;
  llvm::SmallVector<mlir::AffineExpr> sizes;
  llvm::DenseMap<mlir::AffineExpr, int64_t> sizeNumbers;
  llvm::DenseMap<mlir::Type, int64_t> typeNumbers;
  llvm::DenseMap<mlir::StringAttr, int64_t> symbolNumbers;
  llvm::DenseSet<mlir::StringAttr> stateNames;
  llvm::DenseSet<mlir::StringAttr> segmentNames;
  llvm::DenseMap<mlir::StringAttr, int64_t> inputNumbers;
};

} // namespace fsdpc
