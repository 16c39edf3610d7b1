#include "passes/kernels/Dequantize.h"

#include "passes/Passes.h"
#include "passes/analysis/Calls.h"
#include "passes/kernels/Library.h"

using namespace mlir;

namespace fsdpc {

Value createDequantization(OpBuilder &builder, Location loc, fsdp::ParameterOp parameter, Value bytes,
                           compute::TensorType type, SymbolTable &kernels, bool isGpu) {
  const SmallVector<int64_t> shape = type.getShape();
  const schema::QuantizedLayout layout(*parameter.getQuantized(), shape);
  // A weight of 16 bits is rounded to its own dtype, whichever it is then read as.
  const Type declared = parameter.getDequantizedType()->getElementType();
  const Type dtype = declared.isF32() ? type.getElementType() : declared;
  const int64_t padded = layout.blocks * layout.blockElements;

  const std::array<Type, 2> arguments = {MemRefType::get({layout.bytes}, builder.getI8Type()),
                                         MemRefType::get({padded}, dtype)};
  OwningOpRef<func::FuncOp> kernel =
      func::FuncOp::create(builder.getUnknownLoc(), kUnnamedKernel, builder.getFunctionType(arguments, {}));
  auto body = OpBuilder::atBlockEnd(kernel->addEntryBlock());
  func::ReturnOp::create(body, kernel->getLoc());
  (*kernel)->setAttr(kLoopsAttribute, builder.getDenseI64ArrayAttr({layout.blocks, layout.blockElements}));
  (*kernel)->setAttr(kDequantizesAttribute, parameter.getQuantizedAttr());
  (*kernel)->setAttr(kWeightShapeAttribute, builder.getDenseI64ArrayAttr(shape));
  const StringAttr name = addKernel(std::move(kernel), "dequantize_", kernels);

  const int64_t threadBlocks = llvm::divideCeilSigned(padded / dequantizedLanes(layout, isGpu), kDequantizeThreads);
  const Value flat = createCall(builder, loc, kKernelCallee,
                                {name, builder.getI64IntegerAttr(isGpu ? threadBlocks : layout.blocks),
                                 builder.getI64IntegerAttr(isGpu ? kDequantizeThreads : layout.blockElements), bytes},
                                compute::TensorType::get(dtype, {padded}))
                         .getResult(0);
  const Value weight = createView(builder, flat, type.withElementType(dtype));
  return weight.getType() == type ? weight : compute::createCast(builder, loc, weight, type).getResult(0);
}

} // namespace fsdpc
