#include "passes/lower/LowerRules.h"

#include "mlir/Conversion/ArithToLLVM/ArithToLLVM.h"
#include "mlir/Conversion/LLVMCommon/ConversionTarget.h"
#include "mlir/Conversion/LLVMCommon/TypeConverter.h"
#include "mlir/Conversion/MathToLLVM/MathToLLVM.h"
#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/IR/IRMapping.h"
#include "passes/analysis/Rules.h"

using namespace mlir;

namespace fsdpc {
namespace {

schema::Ref describePlace(const fsdp::Place &place) {
  using Kind = schema::Ref::Kind;
  // In the order of `fsdp::Slot`.
  constexpr std::array kKinds = {Kind::Weights, Kind::Gradient, Kind::Rounded,
                                 Kind::State,   Kind::Presence, Kind::Setting};
  return {kKinds.at(static_cast<size_t>(place.slot)), place.key.str(), place.member, place.group};
}

void describeTensors(Operation *op, schema::RuleInfo &info) {
  for (const bool isWritten : {false, true}) {
    for (const std::optional<fsdp::Place> &place : fsdp::getMovedPlaces(op, isWritten)) {
      if (!place || place->slot != fsdp::Slot::State)
        continue;
      const auto isSame = [&](const schema::Ref &each) {
        return each.key == place->key && each.member == place->member;
      };
      if (llvm::none_of(info.touched, isSame))
        info.touched.push_back(describePlace(*place));
      if (isWritten)
        info.set.push_back(describePlace(*place));
    }
  }
  if (auto map = dyn_cast<fsdp::MapOp>(op)) {
    info.kernel = map.getKernel();
    for (const StringRef name : map.getTensors())
      info.tensors.push_back(describePlace(fsdp::Place::parse(name, 0).value_or(fsdp::Place())));
  }
}

LogicalResult convertArithmetic(Operation *function) {
  const LLVMTypeConverter converter(function->getContext());
  RewritePatternSet patterns(function->getContext());
  populateMathToLLVMConversionPatterns(converter, patterns);
  arith::populateArithToLLVMConversionPatterns(converter, patterns);
  return applyFullConversion(function, LLVMConversionTarget(*function->getContext()), std::move(patterns));
}

} // namespace

FailureOr<LLVM::LLVMFuncOp> lowerRule(LlvmBuilder &builder, Manifest &manifest, fsdp::RuleOp rule) {
  if (hasWorkOnTensors(rule))
    return rule.emitOpError("cannot be lowered; run --fsdp-shard-rules first");
  schema::RuleInfo &info = manifest.addRule();
  for (const ArrayAttr members : rule.getApplications().getAsRange<ArrayAttr>()) {
    std::vector<size_t> &numbers = info.applications.emplace_back();
    for (const auto name : members.getAsRange<FlatSymbolRefAttr>())
      numbers.push_back(manifest.numberOf(name));
  }

  builder.setLoc(rule.getLoc());
  auto function =
      builder.beginFunction("rule." + Twine(manifest.countRules() - 1), {builder.pointerType(), builder.pointerType()});
  const Type f64 = builder.getF64Type();
  SmallVector<Value> outputs;
  const auto addOutput = [&](Value number) {
    outputs.push_back(number);
    return outputs.size() - 1;
  };
  for (Operation &op : *rule.getBody()) {
    if (isa<fsdp::MapOp, fsdp::DelegateOp>(op)) {
      llvm::append_range(outputs, op.getOperands());
      describeTensors(&op, info);
    }
  }
  IRMapping values;
  for (Operation &op : *rule.getBody()) {
    if (auto get = dyn_cast<fsdp::GetOp>(op)) {
      const Value input =
          LLVM::LoadOp::create(builder, f64, builder.entry(function.getArgument(0), std::ssize(info.inputs)));
      info.inputs.push_back(describePlace(get.getPlace()));
      values.map(get.getResult(),
                 get.getType() == f64 ? input : arith::FPToUIOp::create(builder, get.getType(), input));
    } else if (auto set = dyn_cast<fsdp::SetOp>(op)) {
      info.assignments.push_back({describePlace(set.getPlace()), addOutput(set.getValue())});
    } else if (auto condition = dyn_cast<fsdp::OnlyIfOp>(op)) {
      info.condition = addOutput(condition.getCondition());
    } else if (auto require = dyn_cast<fsdp::RequireOp>(op)) {
      info.requirements.push_back({addOutput(require.getCondition()), require.getMessage().str()});
    } else if (!isa<fsdp::MapOp, fsdp::DelegateOp>(op)) {
      builder.clone(op, values);
    }
  }
  info.outputCount = outputs.size();
  for (auto [index, output] : llvm::enumerate(outputs)) {
    const Value number = values.lookup(output);
    LLVM::StoreOp::create(builder, number.getType() == f64 ? number : arith::UIToFPOp::create(builder, f64, number),
                          builder.entry(function.getArgument(1), static_cast<int64_t>(index)));
  }
  LLVM::ReturnOp::create(builder, ValueRange());
  if (failed(convertArithmetic(function)))
    return failure();
  return function;
}

} // namespace fsdpc
