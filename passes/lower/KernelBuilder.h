#pragma once

// What the lowerings of a generated kernel for the CPU and for a GPU share.

#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/Dialect/LLVMIR/LLVMDialect.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"

namespace fsdpc {

/// Builds an `llvm.func` beside a kernel's `func.func`, and knows the kernel's sizes and addresses in it.
class KernelBuilder : public mlir::ImplicitLocOpBuilder {
public:
  using Value = mlir::Value;
  using GenericOp = mlir::linalg::GenericOp;

  struct Memory {
    Value start;
    llvm::SmallVector<Value> strides;
  };

  KernelBuilder(mlir::func::FuncOp kernel, unsigned indexBits, mlir::arith::IntegerOverflowFlags indexFlags = {});

  mlir::LLVM::LLVMFuncOp beginFunction(llvm::ArrayRef<mlir::Type> arguments, mlir::Type result = nullptr);
  /// Calls `nextNumber` for each dynamic size and stride, and `nextTensor` for each address.
  void bind(llvm::function_ref<Value()> nextNumber, llvm::function_ref<Value()> nextTensor);
  /// Fills in `uniforms` for an update kernel. `numbers` is their address, and `evaluate` emits one op on scalars.
  void computeUniforms(Value scale, Value numbers, llvm::function_ref<Value(mlir::Operation &)> evaluate);

  Value integer(int64_t value) { return mlir::arith::ConstantIntOp::create(*this, value, indexBits); }
  Value add(Value a, Value b) { return mlir::arith::AddIOp::create(*this, a, b, indexFlags); }
  Value multiply(Value a, Value b) { return mlir::arith::MulIOp::create(*this, a, b, indexFlags); }
  Value divide(Value a, Value b) { return mlir::arith::DivUIOp::create(*this, a, b); }
  Value remainder(Value a, Value b) { return mlir::arith::RemUIOp::create(*this, a, b); }

  /// `body` gets the counter and what the last iteration returned, or `carried`, which may be null.
  Value loop(Value begin, Value end, Value step, Value carried, llvm::function_ref<Value(Value, Value)> body);
  /// The counters of loops of these sizes, at their iteration `number`.
  llvm::SmallVector<Value> countersAt(Value number, llvm::ArrayRef<Value> sizes);
  /// The counters of all loops but the last.
  llvm::SmallVector<Value> countersOf(Value row) { return countersAt(row, llvm::ArrayRef(loops).drop_back()); }

  Value columnsOf(GenericOp op);
  bool isPerRow(GenericOp op) const { return op.getNumLoops() < loops.size(); }
  bool followsColumns(GenericOp op, mlir::OpOperand &operand) const {
    return op.getMatchingIndexingMap(&operand).isFunctionOfDim(loops.size() - 1);
  }
  static bool reducesRows(GenericOp op) {
    return op.getIteratorTypesArray().back() == mlir::utils::IteratorType::reduction;
  }
  static bool takesMaximum(GenericOp op) { return isa<mlir::arith::MaximumFOp>(op.getBody()->back().getPrevNode()); }
  Value identityOf(GenericOp op);

  static mlir::MemRefType typeOf(mlir::OpOperand &operand) { return cast<mlir::MemRefType>(operand.get().getType()); }
  static mlir::Type dtypeOf(mlir::OpOperand &operand) { return typeOf(operand).getElementType(); }
  static bool hasUnitStride(mlir::OpOperand &operand) {
    return typeOf(operand).getStridesAndOffset().first.back() == 1;
  }
  mlir::Type storedType(mlir::Type dtype) { return dtype.isInteger(1) ? getI8Type() : dtype; }
  unsigned bytesOf(mlir::Type dtype) { return storedType(dtype).getIntOrFloatBitWidth() / 8; }
  Value advance(Value address, mlir::Type dtype, Value elements);
  /// The address of an operand's element. The loops that `counters` lacks are at their start.
  Value addressAt(GenericOp op, mlir::OpOperand &operand, llvm::ArrayRef<Value> counters);

  mlir::func::FuncOp kernel;
  mlir::Type pointer;
  llvm::SmallVector<Value> loops;
  Value rows;
  llvm::DenseMap<Value, Memory> memories;
  /// The present row's element of each memref that a reduction has written.
  llvm::DenseMap<Value, Value> totals;
  /// The scalars that an update kernel has outside its loop.
  llvm::DenseMap<Value, Value> uniforms;

private:
  unsigned indexBits;
  mlir::arith::IntegerOverflowFlags indexFlags;
};

} // namespace fsdpc
