#include "compiler/Compile.h"

#include "compiler/Emit.h"

#include "mlir/Parser/Parser.h"
#include "llvm/Support/FileSystem.h"
#include "llvm/Support/MemoryBuffer.h"
#include "llvm/Support/SourceMgr.h"

using namespace mlir;

namespace fsdpc {
namespace {

llvm::Error checkIsExportedModel(ModuleOp module, StringRef input) {
  if (!fsdp::findDeclaration<fsdp::FormatOp>(module) || !fsdp::findDeclaration<fsdp::OptimizerOp>(module))
    return llvm::createStringError(
        input + " is not a model that fsdpc.export wrote: it has no fsdp.format or no fsdp.optimizer");
  for (const StringRef name : {"micro_batch", "update", "gather_weights"})
    if (llvm::none_of(module.getOps<fsdp::FuncOp>(), [&](fsdp::FuncOp function) { return function.getName() == name; }))
      return llvm::createStringError(input + " has no function \"" + name + "\"");
  return llvm::Error::success();
}

} // namespace

llvm::Error compile(StringRef input, const PipelineOptions &options, OutputKind kind, StringRef runtimeFolder,
                    StringRef output) {
  auto text = llvm::MemoryBuffer::getFile(input);
  if (!text)
    return llvm::createFileError(input, text.getError());
  if (llvm::sys::fs::equivalent(input, output))
    return llvm::createStringError("the output would overwrite the model " + input);
  if ((*text)->getBuffer().contains('\0'))
    return llvm::createStringError(input + " is not text; pass the model.mlir that fsdpc.export wrote");
  llvm::SourceMgr sources;
  sources.AddNewSourceBuffer(std::move(*text), llvm::SMLoc());

  MLIRContext context(MLIRContext::Threading::DISABLED);
  context.loadDialect<fsdp::FsdpDialect>();
  context.printOpOnDiagnostic(false);
  const SourceMgrDiagnosticHandler diagnostics(sources, &context);
  OwningOpRef<ModuleOp> module = parseSourceFile<ModuleOp>(sources, &context);
  if (!module)
    return llvm::createStringError(input + " is not a valid model");
  if (llvm::Error error = checkIsExportedModel(*module, input))
    return error;

  PassManager passes(&context);
  buildPipeline(passes, options);
  passes.addPass(createLowerToLlvm());
  if (failed(passes.run(*module))) {
    std::string flags;
    llvm::raw_string_ostream stream(flags);
    options.print(stream);
    return llvm::createStringError(input + " does not compile; to replay, run fsdp-opt on it with --fsdp-pipeline='" +
                                   StringRef(flags).trim("{} ") +
                                   "' --fsdp-lower-to-llvm --mlir-print-ir-after-failure");
  }

  SmallString<0> object;
  llvm::raw_svector_ostream stream(object);
  if (llvm::Error error = emitObject(*module, stream))
    return error;
  return link(object, kind, runtimeFolder, output);
}

} // namespace fsdpc
