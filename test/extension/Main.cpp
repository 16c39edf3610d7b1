// fsdp-opt with one more op in the dialect.

#include "compiler/Pipeline.h"
#include "dialects/fsdp/Transfers.h"
#include "mlir/Tools/mlir-opt/MlirOptMain.h"

#define GET_OP_CLASSES
#include "test/extension/AllToAll.h.inc"
#define GET_OP_CLASSES
#include "test/extension/AllToAll.cpp.inc"

int main(int argc, char **argv) {
  mlir::DialectRegistry registry;
  registry.insert<fsdpc::compute::ComputeDialect, fsdpc::fsdp::FsdpDialect>();
  registry.addExtension(+[](mlir::MLIRContext * /*context*/, fsdpc::fsdp::FsdpDialect *dialect) {
    mlir::RegisteredOperationName::insert<fsdpc::fsdp::AllToAllOp>(*dialect);
  });
  fsdpc::registerPassesAndPipeline();
  return mlir::asMainReturnCode(mlir::MlirOptMain(argc, argv, "fsdp-opt, with fsdp.all_to_all", registry));
}
