#pragma once

#include "mlir/Dialect/LLVMIR/LLVMDialect.h"
#include "mlir/IR/AffineExpr.h"
#include "mlir/IR/BuiltinOps.h"
#include "llvm/ADT/StringSet.h"

namespace fsdpc {

/// The few shapes of LLVM code that lowering needs. Every integer is 64 bits wide.
class LlvmBuilder : public mlir::ImplicitLocOpBuilder {
public:
  explicit LlvmBuilder(mlir::ModuleOp target);

  /// Starts an internal function without a result, and inserts into its body.
  mlir::LLVM::LLVMFuncOp beginFunction(const llvm::Twine &name, llvm::ArrayRef<mlir::Type> arguments);
  /// Starts a constant global whose initialiser the caller builds and returns.
  mlir::LLVM::GlobalOp beginGlobal(llvm::StringRef name, mlir::Type type, mlir::LLVM::Linkage linkage);
  /// These two are defined elsewhere. `result` may be null.
  mlir::LLVM::GlobalOp declareGlobal(llvm::StringRef name, mlir::Type type);
  mlir::LLVM::LLVMFuncOp declareFunction(llvm::StringRef name, llvm::ArrayRef<mlir::Type> arguments, mlir::Type result);
  /// Returns an aggregate of `fields` from the initialiser of a global.
  void returnAggregate(mlir::Type type, mlir::ValueRange fields);

  mlir::Type pointerType() { return mlir::LLVM::LLVMPointerType::get(getContext()); }
  mlir::Value integer(int64_t value);
  mlir::Value addBytes(mlir::Value pointer, mlir::Value bytes);
  /// The address of 8-byte entry `index` of an array.
  mlir::Value entry(mlir::Value array, int64_t index);
  mlir::Value loadInteger(mlir::Value array, int64_t index);
  /// The address of a new constant that holds `bytes` and a terminating zero.
  mlir::Value constantBytes(llvm::StringRef name, llvm::StringRef bytes);
  /// The address of a C string, which is defined once for each text.
  mlir::Value constantText(llvm::StringRef text);
  /// Computes `size`, given the array of the batch dimensions.
  mlir::Value evaluate(mlir::AffineExpr size, mlir::Value dims);

  /// Calls a function of the runtime, declaring it on first use. `result` may be null.
  mlir::Value callRuntime(llvm::StringRef name, mlir::ValueRange arguments, mlir::Type result = nullptr);

private:
  mlir::Value floorDivide(mlir::Value dividend, mlir::Value positiveDivisor);

  mlir::ModuleOp target;
  llvm::StringMap<mlir::LLVM::LLVMFuncOp> declared;
  llvm::StringSet<> texts;
};

} // namespace fsdpc
