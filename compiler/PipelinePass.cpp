// The pipeline on a command line: as the pass `--fsdp-pipeline` of fsdp-opt, and as the flags of fsdp-compile.

#include "compiler/Pipeline.h"
#include "planner/Machine.h"

#include "llvm/ADT/StringExtras.h"

using namespace mlir;

namespace fsdpc {

#define GEN_PASS_DEF_PIPELINE
#include "compiler/Pipeline.h.inc"

class PipelinePass : public impl::PipelineBase<PipelinePass> {
  friend PipelineFlags;

public:
  using Base::Base;

  PipelineOptions read() const {
    return {.worldSize = worldSize,
            .strategy = strategy,
            .shardSize = shardSize,
            .layout = layout,
            .precision = precision,
            .target = target,
            .cudaArch = cudaArch,
            .evaluation = evaluation,
            .splitBackward = splitBackward,
            .bucketBytes = bucketBytes,
            .prefetch = prefetch,
            .fuseStateGathers = fuseStateGathers,
            .disabled = llvm::to_vector(disabled),
            .memoryBudget = memoryBudget,
            .machine = machine,
            .microBatches = microBatches,
            .threads = threads,
            .workspace = workspace,
            .pins = llvm::to_vector(pins),
            .arenaBytes = arenaBytes,
            .offloadTo = llvm::to_vector(offloadTo),
            .hostMemory = hostMemory,
            .quantizeFrozen = llvm::to_vector(quantizeFrozen),
            .mesh = mesh,
            .splitAttention = splitAttention,
            .chunkBytes = chunkBytes,
            .busyRanks = busyRanks};
  }

  LogicalResult initializeOptions(StringRef text, function_ref<LogicalResult(const Twine &)> reportError) override {
    if (failed(Base::initializeOptions(text, reportError)))
      return failure();
    OpPassManager passes(ModuleOp::getOperationName());
    llvm::Error error = buildPipeline(passes, read());
    return error ? reportError(llvm::toString(std::move(error))) : success();
  }

  void getDependentDialects(DialectRegistry &registry) const override {
    OpPassManager passes(ModuleOp::getOperationName());
    llvm::consumeError(buildPipeline(passes, read()));
    passes.getDependentDialects(registry);
  }

  void runOnOperation() override {
    OpPassManager passes(ModuleOp::getOperationName());
    if (llvm::Error error = buildPipeline(passes, read())) {
      emitError(UnknownLoc::get(&getContext()), llvm::toString(std::move(error)));
      signalPassFailure();
    } else if (failed(runPipeline(passes, getOperation()))) {
      signalPassFailure();
    }
  }
};

void registerPassesAndPipeline() {
  registerFsdpPasses();
  registerPass([] { return createPipeline(); });
}

std::string formatOptions(const PipelineOptions &options) {
  std::string text;
  llvm::raw_string_ostream stream(text);
  createPipeline(options)->printAsTextualPipeline(stream);
  return StringRef(text).split('{').second.drop_back().trim().str();
}

PipelineFlags::PipelineFlags(llvm::cl::OptionCategory &general, llvm::cl::OptionCategory &planning)
    : pass(std::make_unique<PipelinePass>()),
      disableHelp((pass->disabled.HelpStr + ", of " + llvm::join(listOptimisations(), ", ")).str()),
      pins("pin", llvm::cl::desc(pass->pins.HelpStr), llvm::cl::value_desc(pass->pins.ValueStr),
           llvm::cl::cat(planning)),
      offloadTo("offload-to", llvm::cl::desc(pass->offloadTo.HelpStr), llvm::cl::value_desc(pass->offloadTo.ValueStr),
                llvm::cl::cat(planning)),
      quantizeFrozen("quantize-frozen", llvm::cl::desc(pass->quantizeFrozen.HelpStr),
                     llvm::cl::value_desc(pass->quantizeFrozen.ValueStr), llvm::cl::cat(general)) {
  pass->disabled.setDescription(disableHelp);
  // LLVM has a flag --threads of its own.
  pass->threads.setArgStr("rank-threads");
  pass->arenaBytes.setHiddenFlag(llvm::cl::Hidden);
  const std::array<llvm::cl::Option *, 7> ofPlanning = {&pass->hostMemory,   &pass->memoryBudget, &pass->machine,
                                                        &pass->microBatches, &pass->threads,      &pass->workspace,
                                                        &pass->arenaBytes};
  // A pass keeps its options in a subcommand of its own, and an option in no subcommand is the program's.
  const llvm::cl::SubCommand *own = *pass->worldSize.Subs.begin();
  for (const auto &entry : own->OptionsMap) {
    llvm::cl::Option *option = entry.second;
    // The compiler itself decides which of its programs evaluates.
    if (option == &pass->evaluation || option == std::addressof(pass->pins) ||
        option == std::addressof(pass->offloadTo) || option == std::addressof(pass->quantizeFrozen))
      continue;
    option->Subs.clear();
    option->addCategory(llvm::is_contained(ofPlanning, option) ? planning : general);
    option->addArgument();
  }
}

PipelineFlags::~PipelineFlags() = default;

PipelineOptions PipelineFlags::read() const {
  PipelineOptions options = pass->read();
  options.pins = llvm::to_vector(pins);
  options.offloadTo = llvm::to_vector(offloadTo);
  options.quantizeFrozen = llvm::to_vector(quantizeFrozen);
  // An empty budget, as an unset variable gives, is malformed and not absent.
  if (pass->memoryBudget.hasValue() && options.memoryBudget.empty())
    options.memoryBudget = " ";
  if (!pass->target.hasValue() && !options.machine.empty()) {
    // A description that cannot be read is reported later, by the compiler.
    const auto machine = llvm::expectedToOptional(planner::Machine::load(options.machine, /*isGpuByDefault=*/false));
    options.target = machine && machine->isGpu ? "cuda" : "cpu";
  }
  return options;
}

} // namespace fsdpc
