#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/Dialect/MemRef/IR/MemRef.h"
#include "passes/Passes.h"
#include "passes/analysis/Aliases.h"
#include "passes/analysis/Calls.h"
#include "passes/kernels/Dequantize.h"
#include "planner/Pins.h"

using namespace mlir;

namespace fsdpc {

#define GEN_PASS_DEF_QUANTIZEFROZEN
#include "passes/Passes.h.inc"

namespace {

/// By parameter. The format of one that is exempted again is empty.
using Formats = llvm::MapVector<fsdp::ParameterOp, StringRef>;

bool canBeQuantized(fsdp::ParameterOp parameter) {
  const compute::TensorType type = parameter.getType();
  const Type dtype = type.getElementType();
  return parameter.getStartsFrozen() && type.getSizes().size() > 1 && type.getNumElements() > 0 &&
         (dtype.isF32() || dtype.isBF16() || dtype.isF16());
}

bool isBelow(const llvm::GlobPattern &glob, fsdp::ParameterOp parameter) {
  const auto matches = [&](StringRef name) { return planner::findMatch(glob, name).has_value(); };
  const ArrayAttr aliases = parameter.getAliasesAttr();
  return matches(parameter.getSymName()) || (aliases && llvm::any_of(aliases.getAsValueRange<StringAttr>(), matches));
}

/// `text` is FORMAT or PATTERN=FORMAT.
llvm::Error choose(StringRef text, ModuleOp module, Formats &formats) {
  const bool hasPattern = text.contains('=');
  const StringRef pattern = hasPattern ? text.rsplit('=').first : "*";
  const StringRef format = hasPattern ? text.rsplit('=').second : text;
  if (!llvm::is_contained(schema::kQuantizedFormats, std::string_view(format)) && (!hasPattern || format != "none"))
    return llvm::createStringError("there is no quantised format '" + format + "'; there are " +
                                   llvm::join(schema::kQuantizedFormats, ", "));
  llvm::Expected<llvm::GlobPattern> glob = llvm::GlobPattern::create(pattern);
  if (!glob)
    return llvm::createStringError("the pattern '" + pattern + "' is no glob: " + llvm::toString(glob.takeError()));
  bool isAny = false;
  for (auto parameter : module.getOps<fsdp::ParameterOp>()) {
    if (canBeQuantized(parameter) && (hasPattern ? isBelow(*glob, parameter) : parameter->hasAttr(kLinearAttribute))) {
      formats[parameter] = format == "none" ? "" : format;
      isAny = true;
    }
  }
  if (isAny)
    return llvm::Error::success();
  return llvm::createStringError(hasPattern
                                     ? "there is nothing to quantise: '" + pattern + "' matches no frozen matrix"
                                     : "there is nothing to quantise: no linear layer is frozen from the start, apart "
                                       "from the output head. Freeze the base, or name other modules by a pattern");
}

/// An export has rules for frozen parameters too, in case a schedule unfreezes them.
void dropUpdates(ModuleOp module, const DenseSet<Attribute> &quantized) {
  const auto isQuantized = [&](Attribute member) { return quantized.contains(member); };
  for (auto rule : llvm::make_early_inc_range(module.getOps<fsdp::RuleOp>())) {
    const auto kept = llvm::filter_to_vector(rule.getApplications(), [&](Attribute members) {
      return llvm::none_of(cast<ArrayAttr>(members), isQuantized);
    });
    if (kept.empty())
      rule.erase();
    else
      rule.setApplicationsAttr(ArrayAttr::get(module.getContext(), kept));
  }
  for (auto state : llvm::make_early_inc_range(module.getOps<fsdp::StateOp>()))
    if (isQuantized(state.getParameterAttr()))
      state.erase();
}

/// Each call dequantises for itself, so that no weight waits for backward in full precision.
void rewriteUses(fsdp::ReadParameterOp read, fsdp::ParameterOp parameter, SymbolTable &kernels, bool isGpu) {
  OpBuilder builder(read);
  const Value bytes =
      fsdp::ReadParameterOp::create(builder, read.getLoc(), parameter.getType(), read.getParameterAttr());
  DenseMap<Operation *, Value> byUser;
  for (OpOperand *use : getConsumers(read)) {
    if (isa<fsdp::EmitOp>(use->getOwner())) {
      use->set(bytes);
      continue;
    }
    Value &weight = byUser[use->getOwner()];
    if (!weight) {
      builder.setInsertionPoint(use->getOwner());
      weight =
          createDequantization(builder, use->getOwner()->getLoc(), parameter, bytes, read.getType(), kernels, isGpu);
    }
    rebase(*use, read, weight);
  }
}

struct QuantizeFrozenPass : impl::QuantizeFrozenBase<QuantizeFrozenPass> {
  using Base::Base;

  llvm::Error quantize() {
    ModuleOp module = getOperation();
    Formats formats;
    for (const std::string &text : quantizeFrozen)
      if (llvm::Error error = choose(text, module, formats))
        return error;
    formats.remove_if([](const auto &entry) { return entry.second.empty(); });
    if (formats.empty())
      return llvm::Error::success();

    DenseSet<Attribute> names;
    const Type byte = IntegerType::get(&getContext(), 8, IntegerType::Unsigned);
    for (auto [parameter, format] : formats) {
      if (!parameter.getFrozen())
        return llvm::createStringError("cannot unfreeze '" + parameter.getSymName() + "': it is quantised to " +
                                       format + ". Leave it frozen, or leave it out of what is quantised");
      const compute::TensorType type = parameter.getType();
      parameter.setQuantized(format);
      parameter.setDequantizedType(type);
      parameter.setType(compute::TensorType::get(byte, {schema::QuantizedLayout(format, type.getShape()).bytes}));
      parameter.setAligned(std::nullopt);
      names.insert(FlatSymbolRefAttr::get(parameter));
    }
    dropUpdates(module, names);

    const SymbolTable symbols(module);
    SymbolTable kernels(findOrAddKernels(module));
    for (auto function : module.getOps<fsdp::FuncOp>()) {
      for (auto read : llvm::to_vector(function.getOps<fsdp::ReadParameterOp>()))
        if (names.contains(read.getParameterAttr()))
          rewriteUses(read, symbols.lookup<fsdp::ParameterOp>(read.getParameter()), kernels, targetsCuda(module));
      eraseDeadOps(function);
    }
    return llvm::Error::success();
  }

  void runOnOperation() override {
    if (failed(reportRefusal(getContext(), quantize())))
      signalPassFailure();
  }
};

} // namespace
} // namespace fsdpc
