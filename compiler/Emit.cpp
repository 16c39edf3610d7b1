#include "compiler/Emit.h"

#include "mlir/Target/LLVMIR/Dialect/Builtin/BuiltinToLLVMIRTranslation.h"
#include "mlir/Target/LLVMIR/Dialect/LLVMIR/LLVMToLLVMIRTranslation.h"
#include "mlir/Target/LLVMIR/Dialect/NVVM/NVVMToLLVMIRTranslation.h"
#include "mlir/Target/LLVMIR/Export.h"
#include "passes/Passes.h"
#include "llvm/IR/Constants.h"
#include "llvm/IR/LegacyPassManager.h"
#include "llvm/IR/Module.h"
#include "llvm/Linker/Linker.h"
#include "llvm/MC/TargetRegistry.h"
#include "llvm/Passes/PassBuilder.h"
#include "llvm/Support/TargetSelect.h"
#include "llvm/Target/TargetMachine.h"
#include "llvm/TargetParser/Host.h"

using namespace llvm;

namespace fsdpc {
namespace {

struct Machine {
  std::string triple = sys::getProcessTriple();
  std::string processor = "generic";
  std::string features = {};
  /// The pipeline of LLVM's optimisations. If it is empty, code generation does not optimise either.
  StringRef passes = "";
  CodeGenFileType output = CodeGenFileType::ObjectFile;
};

// The loops come vectorised, so all that is left is to tidy them, in a fraction of the time of -O2.
constexpr StringLiteral kKernelPasses = "function(instcombine<no-verify-fixpoint>,early-cse,simplifycfg,loop-mssa(loop-"
                                        "rotate,licm),instcombine<no-verify-fixpoint>,simplifycfg)";

Error optimise(Module &module, TargetMachine &machine, StringRef pipeline) {
  LoopAnalysisManager loops;
  FunctionAnalysisManager functions;
  CGSCCAnalysisManager components;
  ModuleAnalysisManager modules;
  PassBuilder builder(&machine);
  builder.registerModuleAnalyses(modules);
  builder.registerCGSCCAnalyses(components);
  builder.registerFunctionAnalyses(functions);
  builder.registerLoopAnalyses(loops);
  builder.crossRegisterProxies(loops, functions, components, modules);
  ModulePassManager passes;
  if (Error error = builder.parsePassPipeline(passes, pipeline))
    return error;
  passes.run(module, modules);
  return Error::success();
}

Expected<std::string> emit(ArrayRef<mlir::ModuleOp> modules, const Machine &wanted,
                           function_ref<void(Module &)> complete) {
  InitializeAllTargetInfos();
  InitializeNativeTarget();
  InitializeNativeTargetAsmPrinter();
  const Triple triple(wanted.triple);
  std::string problem;
  const Target *target = TargetRegistry::lookupTarget(triple, problem);
  if (target == nullptr)
    return createStringError(problem);
  const std::unique_ptr<TargetMachine> machine(
      target->createTargetMachine(triple, wanted.processor, wanted.features, {}, Reloc::PIC_, std::nullopt,
                                  wanted.passes.empty() ? CodeGenOptLevel::None : CodeGenOptLevel::Default));

  LLVMContext context;
  Module whole("fsdpc_program", context);
  for (mlir::ModuleOp module : modules) {
    mlir::registerBuiltinDialectTranslation(*module.getContext());
    mlir::registerLLVMDialectTranslation(*module.getContext());
    mlir::registerNVVMDialectTranslation(*module.getContext());
    std::unique_ptr<Module> translated = mlir::translateModuleToLLVMIR(module, context);
    if (!translated || Linker::linkModules(whole, std::move(translated)))
      return createStringError("the program cannot be translated to LLVM IR");
  }
  whole.setTargetTriple(triple);
  whole.setDataLayout(machine->createDataLayout());
  complete(whole);
  if (Error error = wanted.passes.empty() ? Error::success() : optimise(whole, *machine, wanted.passes))
    return error;

  SmallString<0> bytes;
  raw_svector_ostream stream(bytes);
  legacy::PassManager passes;
  if (machine->addPassesToEmitFile(passes, stream, nullptr, wanted.output))
    return createStringError("LLVM cannot write code for " + triple.str());
  passes.run(whole);
  return std::string(bytes);
}

} // namespace

Expected<std::string> chooseCpuArch(StringRef asked) {
  if (asked == "x86-64" || asked == "x86-64-v3" || asked == "x86-64-v4")
    return asked.str();
  if (asked != "native")
    return createStringError("the CPU architecture must be native, x86-64, x86-64-v3 or x86-64-v4, not '" + asked +
                             "'");
  const StringMap<bool> features = sys::getHostCPUFeatures();
  const auto has = [&](ArrayRef<StringRef> names) {
    return all_of(names, [&](StringRef name) { return features.lookup(name); });
  };
  if (!has({"avx2", "bmi2", "fma"}))
    return "x86-64";
  return has({"avx512f", "avx512bw", "avx512dq", "avx512vl"}) ? "x86-64-v4" : "x86-64-v3";
}

// This code only passes addresses to the runtime. So it needs no optimisation, whose time grows
// faster than the model, and no instruction that some processor lacks.
Expected<std::string> emitPrograms(ArrayRef<mlir::OwningOpRef<mlir::ModuleOp>> modules, StringRef ptx) {
  return emit(map_to_vector(modules, [](const auto &owned) { return *owned; }), {}, [&](Module &whole) {
    GlobalVariable *declared = whole.getNamedGlobal(kPtxSymbol);
    if (declared == nullptr)
      return;
    declared->replaceInitializer(ConstantDataArray::getString(whole.getContext(), ptx));
    declared->setLinkage(GlobalValue::PrivateLinkage);
  });
}

Expected<std::string> emitCpuKernels(mlir::ModuleOp kernels, StringRef cpuArch) {
  return emit(kernels, {.processor = cpuArch.str(), .passes = kKernelPasses}, [](Module & /*whole*/) {});
}

// The driver compiles the PTX for the GPU at hand.
Expected<std::string> emitPtx(mlir::ModuleOp kernels) {
  LLVMInitializeNVPTXTarget();
  LLVMInitializeNVPTXTargetMC();
  LLVMInitializeNVPTXAsmPrinter();
  return emit(kernels, {"nvptx64-nvidia-cuda", "sm_80", "+ptx78", "default<O2>", CodeGenFileType::AssemblyFile},
              [](Module & /*whole*/) {});
}

} // namespace fsdpc
