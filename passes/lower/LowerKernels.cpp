#include "mlir/Conversion/ArithToLLVM/ArithToLLVM.h"
#include "mlir/Conversion/ControlFlowToLLVM/ControlFlowToLLVM.h"
#include "mlir/Conversion/LLVMCommon/ConversionTarget.h"
#include "mlir/Conversion/LLVMCommon/TypeConverter.h"
#include "mlir/Conversion/MathToLLVM/MathToLLVM.h"
#include "mlir/Conversion/SCFToControlFlow/SCFToControlFlow.h"
#include "mlir/Conversion/VectorToLLVM/ConvertVectorToLLVM.h"
#include "mlir/Dialect/ControlFlow/IR/ControlFlow.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/Dialect/LLVMIR/NVVMDialect.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/Math/Transforms/Passes.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"
#include "mlir/Transforms/GreedyPatternRewriteDriver.h"
#include "passes/Passes.h"
#include "passes/kernels/Dequantize.h"
#include "passes/kernels/ElementwiseRule.h"
#include "passes/lower/KernelLoops.h"

using namespace mlir;

namespace fsdpc {

#define GEN_PASS_DEF_LOWERKERNELS
#include "passes/Passes.h.inc"

namespace {

LogicalResult convertToLlvm(ModuleOp kernels) {
  MLIRContext *context = kernels.getContext();
  RewritePatternSet polynomials(context);
  populateMathPolynomialApproximationPatterns(polynomials);
  scf::ForOp::getCanonicalizationPatterns(polynomials, context);
  if (failed(applyPatternsGreedily(kernels, std::move(polynomials))))
    return failure();

  const LLVMTypeConverter converter(context);
  RewritePatternSet patterns(context);
  populateSCFToControlFlowConversionPatterns(patterns);
  populateVectorToLLVMConversionPatterns(converter, patterns);
  populateMathToLLVMConversionPatterns(converter, patterns);
  arith::populateArithToLLVMConversionPatterns(converter, patterns);
  cf::populateControlFlowToLLVMConversionPatterns(converter, patterns);
  LLVMConversionTarget target(*context);
  target.addLegalDialect<NVVM::NVVMDialect>();
  target.addLegalOp<ModuleOp>();
  return applyFullConversion(kernels, target, std::move(patterns));
}

struct LowerKernelsPass : impl::LowerKernelsBase<LowerKernelsPass> {
  using Base::Base;

  void runOnOperation() override {
    ModuleOp kernels = findKernels(getOperation());
    if (!kernels)
      return;
    const bool isGpu = targetsCuda(getOperation());
    const auto buildLoops = isGpu ? buildGpuLoops : buildCpuLoops;
    const auto buildUpdate = isGpu ? buildGpuUpdate : buildCpuUpdate;
    for (auto kernel : llvm::to_vector(kernels.getOps<func::FuncOp>())) {
      if (!kernel->hasAttr(kLoopsAttribute)) {
        kernel.emitOpError("is no kernel that fuse-kernels wrote");
        signalPassFailure();
        return;
      }
      const auto build = kernel->hasAttr(kUpdateAttribute) ? buildUpdate : buildLoops;
      if (failed(kernel->hasAttr(kDequantizesAttribute) ? buildDequantization(kernel, isGpu) : build(kernel))) {
        signalPassFailure();
        return;
      }
      kernel.erase();
    }
    if (toLlvm && failed(convertToLlvm(kernels)))
      signalPassFailure();
  }
};

} // namespace
} // namespace fsdpc
