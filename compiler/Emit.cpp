#include "compiler/Emit.h"

#include "mlir/Target/LLVMIR/Dialect/Builtin/BuiltinToLLVMIRTranslation.h"
#include "mlir/Target/LLVMIR/Dialect/LLVMIR/LLVMToLLVMIRTranslation.h"
#include "mlir/Target/LLVMIR/Export.h"
#include "llvm/IR/LegacyPassManager.h"
#include "llvm/IR/Module.h"
#include "llvm/Linker/Linker.h"
#include "llvm/MC/TargetRegistry.h"
#include "llvm/Support/TargetSelect.h"
#include "llvm/Target/TargetMachine.h"
#include "llvm/TargetParser/Host.h"

namespace fsdpc {

llvm::Error emitObject(llvm::ArrayRef<mlir::OwningOpRef<mlir::ModuleOp>> modules, llvm::raw_pwrite_stream &object) {
  llvm::InitializeNativeTarget();
  llvm::InitializeNativeTargetAsmPrinter();
  const llvm::Triple triple(llvm::sys::getProcessTriple());
  std::string problem;
  const llvm::Target *target = llvm::TargetRegistry::lookupTarget(triple, problem);
  if (target == nullptr)
    return llvm::createStringError(problem);
  // The code only passes addresses to the runtime. So it needs no optimisation, whose time grows
  // faster than the model, and no instruction that some processor lacks.
  const std::unique_ptr<llvm::TargetMachine> machine(target->createTargetMachine(
      triple, "generic", "", {}, llvm::Reloc::PIC_, std::nullopt, llvm::CodeGenOptLevel::None));

  llvm::LLVMContext context;
  llvm::Module whole("fsdpc_program", context);
  for (const auto &owned : modules) {
    mlir::ModuleOp module = *owned;
    mlir::registerBuiltinDialectTranslation(*module.getContext());
    mlir::registerLLVMDialectTranslation(*module.getContext());
    std::unique_ptr<llvm::Module> translated = mlir::translateModuleToLLVMIR(module, context);
    if (!translated || llvm::Linker::linkModules(whole, std::move(translated)))
      return llvm::createStringError("the program cannot be translated to LLVM IR");
  }
  whole.setTargetTriple(triple);
  whole.setDataLayout(machine->createDataLayout());

  llvm::legacy::PassManager passes;
  if (machine->addPassesToEmitFile(passes, object, nullptr, llvm::CodeGenFileType::ObjectFile))
    return llvm::createStringError("LLVM cannot write objects for " + triple.str());
  passes.run(whole);
  return llvm::Error::success();
}

} // namespace fsdpc
