#include "compiler/Compile.h"

#include "compiler/ChooseMesh.h"
#include "compiler/Emit.h"
#include "compiler/ModelText.h"
#include "passes/analysis/Trained.h"
#include "passes/schedule/planning/Step.h"
#include "planner/Sizes.h"

#include "mlir/Parser/Parser.h"
#include "llvm/Support/FileSystem.h"
#include "llvm/Support/MemoryBuffer.h"
#include "llvm/Support/SourceMgr.h"

#include <set>

#include <fsdpc/update_abi.h>

using namespace mlir;

namespace fsdpc {
namespace {

llvm::Error checkIsExportedModel(ModuleOp module, StringRef input, const CompileRequest &request) {
  if (module.walk([](fsdp::OutputOp) { return WalkResult::interrupt(); }).wasInterrupted())
    return request.kind != OutputKind::Executable && request.pipeline.splitBackward
               ? llvm::Error::success()
               : llvm::createStringError(input + " is a module call, which has no step; compile it with "
                                                 "--emit=library --split-backward");
  if (!fsdp::findDeclaration<fsdp::FormatOp>(module) || !fsdp::findDeclaration<fsdp::OptimizerOp>(module))
    return llvm::createStringError(
        input + " is not a model that fsdpc.export wrote: it has no fsdp.format or no fsdp.optimizer");
  for (const StringRef name : {"micro_batch", "update", "gather_weights"})
    if (llvm::none_of(module.getOps<fsdp::FuncOp>(), [&](fsdp::FuncOp function) { return function.getName() == name; }))
      return llvm::createStringError(input + " has no function \"" + name + "\"");
  return llvm::Error::success();
}

/// One program of the chain that the output holds.
struct Stage {
  int64_t firstStep = 1;
  bool evaluates = false;
};

/// A program for each step at which a freeze rule starts, and then the one that evaluates, if the model has that.
llvm::Expected<SmallVector<Stage>> findStages(ModuleOp module, const CompileRequest &request) {
  std::set<int64_t> steps = {1};
  for (const std::string &text : request.freezeRules) {
    llvm::Expected<FreezeRule> rule = FreezeRule::parse(text);
    if (!rule)
      return rule.takeError();
    steps.insert(rule->step);
  }
  // A name that is no precision is refused by the first pass.
  const fsdp::Precision precision =
      fsdp::choosePrecision(module, request.pipeline.precision).value_or(fsdp::Precision::Fp32);
  const bool evaluates = fsdp::findFunction(module, "micro_batch", {precision, true}) != nullptr;
  // A trainer compiles its evaluation by itself, and loads one program at a time.
  if (request.kind != OutputKind::Executable && evaluates &&
      !fsdp::findFunction(module, "micro_batch", {precision, false}))
    return SmallVector<Stage>{{1, true}};
  if (request.kind == OutputKind::Library && steps.size() == 1)
    return SmallVector<Stage>{{1, false}};
  auto stages = llvm::map_to_vector(steps, [](int64_t step) { return Stage{step, false}; });
  if (evaluates)
    stages.push_back({1, true});
  return stages;
}

llvm::Error failedToCompile(const CompileRequest &request, const PipelineOptions &options) {
  return llvm::createStringError(request.input +
                                 " does not compile; to replay, run fsdp-opt on it with --fsdp-pipeline='" +
                                 formatOptions(options) + "' --fsdp-lower-to-llvm --mlir-print-ir-after-failure");
}

llvm::Error selectStage(ModuleOp module, const CompileRequest &request, Stage stage) {
  PassManager choices(module.getContext());
  choices.enableVerifier(false);
  choices.addPass(createSelectVariant({.precision = request.pipeline.precision, .evaluation = stage.evaluates}));
  choices.addPass(createFreeze({.rules = request.freezeRules, .step = stage.firstStep}));
  if (failed(choices.run(module)))
    return llvm::createStringError("the precision or the freeze schedule does not fit " + request.input);

  return llvm::Error::success();
}

void loadDialects(MLIRContext &context) {
  context.loadDialect<fsdp::FsdpDialect>();
  // A program that has been through the pipeline holds kernels.
  DialectRegistry ofKernels;
  createFuseKernels()->getDependentDialects(ofKernels);
  context.appendDialectRegistry(ofKernels);
}

/// All stages share the state, and so the mesh. That suits the stage that trains the most.
llvm::Expected<std::vector<planner::Alternative>> resolveMesh(ModuleOp module, StringRef text, ArrayRef<Stage> stages,
                                                              CompileRequest &request) {
  if (request.pipeline.mesh != "auto")
    return llvm::json::parse<std::vector<planner::Alternative>>(request.alternatives.empty() ? "[]"
                                                                                             : request.alternatives);
  OwningOpRef<ModuleOp> busiest;
  Stage chosen;
  int64_t maxElements = -1;
  for (const Stage stage : stages) {
    OwningOpRef<ModuleOp> program = module.clone();
    if (llvm::Error error = selectStage(*program, request, stage))
      return error;
    int64_t elements = 0;
    for (fsdp::ParameterOp parameter : findTrained(*program))
      elements += parameter.getType().getNumElements();
    if (elements > maxElements)
      std::tie(busiest, chosen, maxElements) = std::tuple(std::move(program), stage, elements);
  }
  const auto read = [&](MLIRContext &context) {
    loadDialects(context);
    OwningOpRef<ModuleOp> program =
        parseSourceString<ModuleOp>(text, ParserConfig(&context, /*verifyAfterParse=*/false));
    llvm::cantFail(selectStage(*program, request, chosen));
    return program;
  };
  request.pipeline.evaluation = chosen.evaluates;
  return chooseMesh(*busiest, read, request.pipeline);
}

/// `arenaBytes` is the least of the stages so far that have a budget, or 0.
llvm::Error scheduleStage(ModuleOp module, const CompileRequest &request, Stage stage, int64_t arenaBytes) {
  if (llvm::Error error = selectStage(module, request, stage))
    return error;
  PipelineOptions options = request.pipeline;
  options.evaluation = stage.evaluates;
  if (stage.evaluates && arenaBytes > 0)
    options.arenaBytes = arenaBytes;
  PassManager passes(module.getContext());
  // Verifying after each pass, as fsdp-opt does, would take longer than the passes. The planner and the last pass
  // verify.
  passes.enableVerifier(false);
  if (llvm::Error error = buildPipeline(passes, options))
    return error;
  // The planner's refusals are about the request, and say all that there is to say.
  std::string refusal;
  const ScopedDiagnosticHandler planner(module.getContext(), [&](Diagnostic &diagnostic) {
    const bool isRefusal = diagnostic.getLocation() == refusalLocation(module.getContext());
    refusal = isRefusal ? diagnostic.str() : refusal;
    return success(isRefusal);
  });
  if (succeeded(passes.run(module)))
    return llvm::Error::success();
  if (refusal.empty())
    return failedToCompile(request, options);
  const std::string when = stage.firstStep > 1 ? "from step " + std::to_string(stage.firstStep) + " on, " : "";
  return llvm::createStringError((stage.evaluates ? "for evaluation, " : when) + refusal);
}

/// A budget must do for every stage that trains, so each that refuses it is heard.
llvm::Error scheduleStages(ModuleOp module, const CompileRequest &request, ArrayRef<Stage> stages,
                           SmallVectorImpl<OwningOpRef<ModuleOp>> &programs) {
  const bool hasBudget = !request.pipeline.memoryBudget.empty();
  llvm::Error errors = llvm::Error::success();
  int64_t minArena = 0;
  for (const Stage stage : stages) {
    if (errors && (!hasBudget || stage.evaluates))
      break;
    ModuleOp program = *programs.emplace_back(module.clone());
    errors = llvm::joinErrors(std::move(errors), scheduleStage(program, request, stage, minArena));
    int64_t arena = 0;
    for (auto function : program.getOps<fsdp::FuncOp>())
      arena = std::max(arena, static_cast<int64_t>(function.getArenaBytes().value_or(0)));
    minArena = hasBudget && (minArena == 0 || arena < minArena) ? arena : minArena;
  }
  return errors;
}

/// Refuses outputs that would destroy an input, and what the planner would only after the other passes.
llvm::Error checkRequest(const CompileRequest &request) {
  const PipelineOptions &options = request.pipeline;
  const std::array<StringRef, 6> files = {request.input,
                                          request.report.trace,
                                          llvm::sys::fs::exists(options.machine) ? StringRef(options.machine) : "",
                                          request.isPlanOnly ? "" : StringRef(request.output),
                                          request.report.json,
                                          request.report.page};
  for (size_t written = 3; written < files.size(); ++written)
    for (const StringRef other : ArrayRef(files).take_front(written))
      if (!files[written].empty() && (files[written] == other || llvm::sys::fs::equivalent(files[written], other)))
        return llvm::createStringError("the output would overwrite " +
                                       Twine(other == request.input ? "the model " : "") + other);
  if (!request.report.trace.empty() && request.report.json.empty() && request.report.page.empty())
    return llvm::createStringError("a trace is shown only by --report or --json");
  if (options.splitBackward && (request.isPlanOnly || !request.report.isEmpty()))
    return llvm::createStringError("a plan describes the fused step, so there is none with --split-backward");
  if (options.splitBackward && request.kind == OutputKind::Executable)
    return llvm::createStringError("an executable runs the fused step, so --split-backward needs --emit=library");
  if (!options.memoryBudget.empty())
    if (llvm::Error error = planner::parseBytes(options.memoryBudget, "the memory budget").takeError())
      return error;
  if (options.memoryBudget.empty() && options.pins.empty() && options.machine.empty() && request.report.isEmpty())
    return llvm::Error::success();
  return Setting::parse(planOptionsOf(options), options.target == "cuda").takeError();
}

/// Compiles the kernels of the programs for which `isWanted` holds, each once, to an object or to PTX. The result is
/// empty if there are none.
llvm::Expected<std::string> compileKernels(ArrayRef<OwningOpRef<ModuleOp>> programs, StringRef target,
                                           const CompileRequest &request, StringRef cpuArch,
                                           function_ref<bool(Operation &)> isWanted) {
  OpBuilder builder(programs[0].get().getContext());
  OwningOpRef<ModuleOp> holder = ModuleOp::create(builder.getUnknownLoc());
  (*holder)->setAttr(kTargetAttribute, builder.getStringAttr(target));
  ModuleOp all = findOrAddKernels(*holder);
  builder.setInsertionPointToEnd(all.getBody());
  DenseSet<Attribute> names;
  for (const OwningOpRef<ModuleOp> &program : programs)
    if (ModuleOp own = findKernels(*program))
      for (Operation &kernel : *own.getBody())
        if (isWanted(kernel) && names.insert(SymbolTable::getSymbolName(&kernel)).second)
          builder.clone(kernel);
  if (names.empty())
    return "";
  PassManager passes(builder.getContext());
  passes.addPass(createLowerKernels());
  if (failed(passes.run(*holder)))
    return llvm::createStringError("the kernels of " + request.input +
                                   " do not compile; --disable=fuse-kernels does without them");
  all->removeAttr(kKernelsAttribute);
  return targetsCuda(*holder) ? emitPtx(all) : emitCpuKernels(all, cpuArch);
}

llvm::Error write(ArrayRef<OwningOpRef<ModuleOp>> programs, const CompileRequest &request, StringRef cpuArch,
                  bool hasHostUpdates) {
  const bool isCuda = request.pipeline.target == "cuda";
  llvm::Expected<std::string> kernels =
      compileKernels(programs, request.pipeline.target, request, cpuArch, [](Operation &) { return true; });
  if (!kernels)
    return kernels.takeError();
  llvm::Expected<std::string> hostUpdates = compileKernels(programs, "cpu", request, cpuArch, [&](Operation &kernel) {
    return hasHostUpdates && SymbolTable::getSymbolName(&kernel).getValue().starts_with(FSDPC_UPDATE_PREFIX);
  });
  if (!hostUpdates)
    return hostUpdates.takeError();
  for (const OwningOpRef<ModuleOp> &program : programs)
    if (ModuleOp own = findKernels(*program))
      own.erase();
  if (request.kind == OutputKind::Ptx)
    return isCuda ? link(*kernels, request.kind, isCuda, {}, request.output)
                  : llvm::createStringError("PTX needs the target cuda");
  llvm::Expected<std::string> object = emitPrograms(programs, isCuda ? StringRef(*kernels) : "");
  if (!object)
    return object.takeError();
  SmallVector<std::string> objects = {*object};
  if (const std::string &forCpu = isCuda ? *hostUpdates : *kernels; !forCpu.empty())
    objects.push_back(forCpu);
  return link(objects, request.kind, isCuda, request.runtime, request.output);
}

} // namespace

llvm::Error compile(CompileRequest request) {
  const StringRef input = request.input;
  auto text = llvm::MemoryBuffer::getFile(input);
  if (!text)
    return llvm::createFileError(input, text.getError());
  if (llvm::Error error = checkRequest(request))
    return error;
  if (llvm::Error error = checkModelText((*text)->getBuffer(), input))
    return error;
  llvm::SourceMgr sources;
  sources.AddNewSourceBuffer(std::move(*text), llvm::SMLoc());

  MLIRContext context(MLIRContext::Threading::DISABLED);
  loadDialects(context);
  context.printOpOnDiagnostic(false);
  const SourceMgrDiagnosticHandler diagnostics(sources, &context);
  OwningOpRef<ModuleOp> module = parseSourceFile<ModuleOp>(sources, &context);
  if (!module)
    return llvm::createStringError(input + " is not a valid model");
  if (llvm::Error error = checkIsExportedModel(*module, input, request))
    return error;

  llvm::Expected<SmallVector<Stage>> stages = findStages(*module, request);
  if (!stages)
    return stages.takeError();
  llvm::Expected<std::string> cpuArch = chooseCpuArch(request.cpuArch);
  if (!cpuArch)
    return cpuArch.takeError();
  auto alternatives = resolveMesh(*module, sources.getMemoryBuffer(1)->getBuffer(), *stages, request);
  if (!alternatives)
    return alternatives.takeError();
  if (request.printsMeshes) {
    llvm::outs() << llvm::json::Value(*alternatives) << '\n';
    return llvm::Error::success();
  }

  SmallVector<OwningOpRef<ModuleOp>> programs;
  if (request.isPlanOnly && stages->size() > 1 && stages->back().evaluates)
    stages->pop_back();
  if (llvm::Error error = scheduleStages(*module, request, *stages, programs))
    return error;
  if (!request.report.isEmpty())
    if (llvm::Error error = reportPlan(*programs.front(), input, request.pipeline, request.report, *alternatives))
      return error;
  if (request.isPlanOnly)
    return llvm::Error::success();
  const bool hasHostUpdates = llvm::any_of(programs, [](const auto &program) { return updatesOnHost(*program); });
  for (unsigned number = 0; number < stages->size(); ++number) {
    PassManager lowering(&context);
    lowering.addPass(createLowerToLlvm({.firstStep = (*stages)[number].firstStep,
                                        .number = number,
                                        .hasNext = number + 1 < stages->size(),
                                        .cpuArch = *cpuArch}));
    if (failed(lowering.run(*programs[number])))
      return failedToCompile(request, request.pipeline);
  }
  return write(programs, request, *cpuArch, hasHostUpdates);
}

} // namespace fsdpc
