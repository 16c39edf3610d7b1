#include "compiler/Pipeline.h"

#include "mlir/Dialect/LLVMIR/LLVMDialect.h"
#include "mlir/Tools/mlir-opt/MlirOptMain.h"
#include "mlir/Transforms/Passes.h"

int main(int argc, char **argv) {
  mlir::DialectRegistry registry;
  registry.insert<fsdpc::compute::ComputeDialect, fsdpc::fsdp::FsdpDialect, mlir::LLVM::LLVMDialect>();
  fsdpc::createFuseKernels()->getDependentDialects(registry);
  fsdpc::createLowerKernels()->getDependentDialects(registry);
  mlir::registerCanonicalizerPass();
  mlir::registerCSEPass();
  fsdpc::registerPassesAndPipeline();
  llvm::cl::SetVersionPrinter([](llvm::raw_ostream &out) { out << "fsdp-opt " FSDPC_VERSION "\n"; });
  return mlir::asMainReturnCode(mlir::MlirOptMain(
      argc, argv, "Runs fsdpc's passes on a model.\n\n  fsdp-opt model.mlir --fsdp-pipeline=\"world-size=4\"\n",
      registry));
}
