#include "fsdpc/program_abi.h"
#include "passes/Passes.h"
#include "passes/lower/FunctionLowering.h"
#include "passes/lower/LowerRules.h"

#include <fsdpc/update_abi.h>

using namespace mlir;

namespace fsdpc {

#define GEN_PASS_DEF_LOWERTOLLVM
#include "passes/Passes.h.inc"

namespace {

LLVM::LLVMFuncOp buildEvaluateSizes(LlvmBuilder &builder, ModuleOp source, ArrayRef<AffineExpr> sizes) {
  auto function = builder.beginFunction("evaluate_sizes", {builder.pointerType(), builder.pointerType()});
  const Value dims = function.getArgument(0);
  for (auto dim : source.getOps<compute::DimOp>())
    if (dim.getOneAttr())
      LLVM::StoreOp::create(builder,
                            LLVM::SMinOp::create(builder, builder.evaluate(dim.getOneAttr().getExpr(), dims),
                                                 builder.evaluate(dim.getOtherAttr().getExpr(), dims)),
                            builder.entry(dims, dim.getNumberAttr().getInt()));
  for (auto [index, size] : llvm::enumerate(sizes))
    LLVM::StoreOp::create(builder, builder.evaluate(size, dims),
                          builder.entry(function.getArgument(1), static_cast<int64_t>(index)));
  LLVM::ReturnOp::create(builder, ValueRange());
  return function;
}

std::string symbolFor(unsigned number) {
  return "fsdpc_compiled_program" + (number == 0 ? "" : "." + std::to_string(number));
}

/// Null if there are no functions.
LLVM::GlobalOp buildTable(LlvmBuilder &builder, StringRef name, ArrayRef<LLVM::LLVMFuncOp> functions) {
  if (functions.empty())
    return nullptr;
  const Type type = LLVM::LLVMArrayType::get(builder.pointerType(), functions.size());
  auto table = builder.beginGlobal(name, type, LLVM::Linkage::Private);
  builder.returnAggregate(type, llvm::map_to_vector(functions, [&](LLVM::LLVMFuncOp each) -> Value {
                            return LLVM::AddressOfOp::create(builder, each).getResult();
                          }));
  return table;
}

/// The kernels are compiled apart, so these are only declared: a function for each, or one text of PTX for all.
LLVM::GlobalOp declareKernels(LlvmBuilder &builder, const Manifest &manifest, bool isCuda) {
  if (manifest.getKernels().empty())
    return nullptr;
  if (isCuda)
    return builder.declareGlobal(kPtxSymbol, builder.getI8Type());
  const auto functions = llvm::map_to_vector(
      manifest.getKernels(), [&](StringRef name) { return builder.declareFunction(name, {}, nullptr); });
  return buildTable(builder, "kernels", functions);
}

LLVM::GlobalOp declareHostUpdates(LlvmBuilder &builder, const Manifest &manifest) {
  SmallVector<LLVM::LLVMFuncOp> functions;
  for (const StringRef name : manifest.getKernels())
    if (name.starts_with(FSDPC_UPDATE_PREFIX))
      functions.push_back(builder.declareFunction(name, {}, nullptr));
  return buildTable(builder, "host_updates", functions);
}

/// Defines the `fsdpc_program` through which the runtime finds everything else.
void buildDescriptor(LlvmBuilder &builder, Manifest &manifest, ArrayRef<LLVM::LLVMFuncOp> functions,
                     ArrayRef<LLVM::LLVMFuncOp> rules, unsigned number, bool hasNext, ModuleOp source) {
  auto evaluateSizes = buildEvaluateSizes(builder, source, manifest.getSizes());
  const Type pointer = builder.pointerType();
  const auto addressOf = [&](auto symbol) -> Value { return LLVM::AddressOfOp::create(builder, symbol); };

  const LLVM::GlobalOp functionTable = buildTable(builder, "functions", functions);
  const LLVM::GlobalOp ruleTable = buildTable(builder, "rules", rules);

  const Type programType =
      LLVM::LLVMStructType::getLiteral(builder.getContext(), {builder.getI64Type(), pointer, pointer, pointer, pointer,
                                                              pointer, pointer, pointer, pointer});
  const LLVM::GlobalOp next = hasNext ? builder.declareGlobal(symbolFor(number + 1), programType) : nullptr;
  const LLVM::GlobalOp kernels = declareKernels(builder, manifest, targetsCuda(source));
  const LLVM::GlobalOp hostUpdates = updatesOnHost(source) ? declareHostUpdates(builder, manifest) : nullptr;
  const auto addressOrNull = [&](LLVM::GlobalOp global) {
    return global ? addressOf(global) : LLVM::ZeroOp::create(builder, pointer);
  };
  builder.beginGlobal(symbolFor(number), programType, LLVM::Linkage::External);
  builder.returnAggregate(programType,
                          {builder.integer(FSDPC_ABI_VERSION), builder.constantBytes("manifest", manifest.finish()),
                           builder.constantBytes("constants", manifest.getConstants()), addressOf(evaluateSizes),
                           addressOrNull(functionTable), addressOrNull(next), addressOrNull(kernels),
                           addressOrNull(ruleTable), addressOrNull(hostUpdates)});
}

LogicalResult lowerProgram(ModuleOp module, int64_t firstStep, unsigned number, bool hasNext, StringRef cpuArch) {
  const Layout layout(module);
  if (failed(layout.verifyComplete()))
    return failure();

  OwningOpRef<ModuleOp> lowered = ModuleOp::create(module.getLoc());
  LlvmBuilder builder(*lowered);
  Manifest manifest(module, firstStep, cpuArch);
  const Spaces spaces(module);
  llvm::StringMap<LLVM::LLVMFuncOp> byName;
  for (auto function : module.getOps<fsdp::FuncOp>()) {
    const std::optional<LLVM::LLVMFuncOp> result =
        FunctionLowering(builder, manifest, layout, spaces, byName).run(function);
    if (!result)
      return failure();
    byName[function.getName()] = *result;
  }
  const auto functions = llvm::map_to_vector(fsdp::findEntryFunctions(module),
                                             [&](fsdp::FuncOp function) { return byName.lookup(function.getName()); });
  SmallVector<LLVM::LLVMFuncOp> rules;
  for (auto rule : module.getOps<fsdp::RuleOp>()) {
    const std::optional<LLVM::LLVMFuncOp> result = lowerRule(builder, manifest, rule);
    if (!result)
      return failure();
    rules.push_back(*result);
  }
  builder.setLoc(module.getLoc());
  buildDescriptor(builder, manifest, functions, rules, number, hasNext, module);
  if (const ModuleOp kernels = findKernels(module))
    kernels->moveBefore(lowered->getBody(), lowered->getBody()->end());
  module.getBodyRegion().takeBody(lowered->getBodyRegion());
  return success();
}

struct LowerToLlvmPass : impl::LowerToLlvmBase<LowerToLlvmPass> {
  using Base::Base;

  void runOnOperation() override {
    if (failed(lowerProgram(getOperation(), firstStep, number, hasNext, cpuArch)))
      signalPassFailure();
  }
};

} // namespace
} // namespace fsdpc
