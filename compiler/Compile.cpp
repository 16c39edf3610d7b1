#include "compiler/Compile.h"

#include "compiler/Emit.h"

#include "mlir/Parser/Parser.h"
#include "llvm/Support/FileSystem.h"
#include "llvm/Support/MemoryBuffer.h"
#include "llvm/Support/SourceMgr.h"

#include <set>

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

/// The steps at which a program starts, in order.
llvm::Expected<SmallVector<int64_t>> findFirstSteps(ArrayRef<std::string> freezeRules) {
  std::set<int64_t> steps = {1};
  for (const std::string &text : freezeRules) {
    llvm::Expected<FreezeRule> rule = FreezeRule::parse(text);
    if (!rule)
      return rule.takeError();
    steps.insert(rule->step);
  }
  return llvm::to_vector(steps);
}

llvm::Error lowerForSteps(ModuleOp module, const CompileRequest &request, int64_t firstStep, int64_t nextStep) {
  PassManager schedule(module.getContext());
  schedule.addPass(createFreeze({.rules = request.freezeRules, .step = firstStep}));
  if (failed(schedule.run(module)))
    return llvm::createStringError("the freeze schedule does not fit " + request.input);

  PassManager passes(module.getContext());
  if (llvm::Error error = buildPipeline(passes, request.pipeline))
    return error;
  passes.addPass(createLowerToLlvm({.firstStep = firstStep, .nextStep = nextStep}));
  if (succeeded(passes.run(module)))
    return llvm::Error::success();
  std::string flags;
  llvm::raw_string_ostream stream(flags);
  request.pipeline.print(stream);
  return llvm::createStringError(request.input +
                                 " does not compile; to replay, run fsdp-opt on it with --fsdp-pipeline='" +
                                 StringRef(flags).trim("{} ") + "' --fsdp-lower-to-llvm --mlir-print-ir-after-failure");
}

} // namespace

llvm::Error compile(const CompileRequest &request) {
  const StringRef input = request.input;
  auto text = llvm::MemoryBuffer::getFile(input);
  if (!text)
    return llvm::createFileError(input, text.getError());
  if (llvm::sys::fs::equivalent(input, request.output))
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

  llvm::Expected<SmallVector<int64_t>> steps = findFirstSteps(request.freezeRules);
  if (!steps)
    return steps.takeError();
  SmallVector<OwningOpRef<ModuleOp>> programs;
  for (auto [index, step] : llvm::enumerate(*steps)) {
    const int64_t nextStep = index + 1 < steps->size() ? (*steps)[index + 1] : 0;
    if (llvm::Error error = lowerForSteps(*programs.emplace_back(module->clone()), request, step, nextStep))
      return error;
  }

  SmallString<0> object;
  llvm::raw_svector_ostream stream(object);
  if (llvm::Error error = emitObject(programs, stream))
    return error;
  return link(object, request.kind, request.runtimeFolder, request.output);
}

} // namespace fsdpc
