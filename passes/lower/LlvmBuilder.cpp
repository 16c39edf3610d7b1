#include "passes/lower/LlvmBuilder.h"

using namespace mlir;

namespace fsdpc {

LlvmBuilder::LlvmBuilder(ModuleOp target)
    : ImplicitLocOpBuilder(target.getLoc(), target.getContext()), target(target) {}

LLVM::LLVMFuncOp LlvmBuilder::beginFunction(const Twine &name, ArrayRef<Type> arguments) {
  setInsertionPointToEnd(target.getBody());
  auto type = LLVM::LLVMFunctionType::get(LLVM::LLVMVoidType::get(getContext()), arguments);
  auto function = LLVM::LLVMFuncOp::create(*this, name.str(), type, LLVM::Linkage::Internal);
  setInsertionPointToStart(function.addEntryBlock(*this));
  return function;
}

LLVM::GlobalOp LlvmBuilder::beginGlobal(StringRef name, Type type, LLVM::Linkage linkage) {
  setInsertionPointToEnd(target.getBody());
  auto global = LLVM::GlobalOp::create(*this, type, /*isConstant=*/true, linkage, name, Attribute());
  createBlock(&global.getInitializerRegion());
  return global;
}

void LlvmBuilder::returnAggregate(Type type, ValueRange fields) {
  Value aggregate = LLVM::ZeroOp::create(*this, type);
  for (auto [index, field] : llvm::enumerate(fields))
    aggregate = LLVM::InsertValueOp::create(*this, aggregate, field, ArrayRef<int64_t>(static_cast<int64_t>(index)));
  LLVM::ReturnOp::create(*this, aggregate);
}

Value LlvmBuilder::integer(int64_t value) {
  return LLVM::ConstantOp::create(*this, getI64Type(), getI64IntegerAttr(value));
}

Value LlvmBuilder::addBytes(Value pointer, Value bytes) {
  return LLVM::GEPOp::create(*this, pointerType(), getI8Type(), pointer, ValueRange(bytes));
}

Value LlvmBuilder::entry(Value array, int64_t index) {
  return LLVM::GEPOp::create(*this, pointerType(), getI64Type(), array,
                             ArrayRef<LLVM::GEPArg>{static_cast<int32_t>(index)});
}

Value LlvmBuilder::loadInteger(Value array, int64_t index) {
  return LLVM::LoadOp::create(*this, getI64Type(), entry(array, index));
}

Value LlvmBuilder::constantBytes(StringRef name, StringRef bytes) {
  const std::string terminated = bytes.str() + '\0';
  auto atTop = ImplicitLocOpBuilder::atBlockBegin(getLoc(), target.getBody());
  auto global = LLVM::GlobalOp::create(atTop, LLVM::LLVMArrayType::get(getI8Type(), terminated.size()),
                                       /*isConstant=*/true, LLVM::Linkage::Private, name, getStringAttr(terminated));
  return LLVM::AddressOfOp::create(*this, global).getResult();
}

Value LlvmBuilder::constantText(StringRef text) {
  const std::string name = ("text." + text).str();
  if (texts.insert(text).second)
    return constantBytes(name, text);
  return LLVM::AddressOfOp::create(*this, pointerType(), name).getResult();
}

Value LlvmBuilder::floorDivide(Value dividend, Value positiveDivisor) {
  // `sdiv` rounds towards zero; the remainder's sign bit says when that was upwards.
  const Value remainder = LLVM::SRemOp::create(*this, dividend, positiveDivisor);
  const Value correction = LLVM::AShrOp::create(*this, remainder, integer(63));
  return LLVM::AddOp::create(*this, LLVM::SDivOp::create(*this, dividend, positiveDivisor), correction);
}

Value LlvmBuilder::evaluate(AffineExpr size, Value dims) {
  if (auto constant = dyn_cast<AffineConstantExpr>(size))
    return integer(constant.getValue());
  if (auto symbol = dyn_cast<AffineSymbolExpr>(size))
    return loadInteger(dims, symbol.getPosition());
  const Value lhs = evaluate(cast<AffineBinaryOpExpr>(size).getLHS(), dims);
  const Value rhs = evaluate(cast<AffineBinaryOpExpr>(size).getRHS(), dims);
  switch (size.getKind()) {
  case AffineExprKind::Add:
    return LLVM::AddOp::create(*this, lhs, rhs);
  case AffineExprKind::Mul:
    return LLVM::MulOp::create(*this, lhs, rhs);
  case AffineExprKind::FloorDiv:
    return floorDivide(lhs, rhs);
  case AffineExprKind::CeilDiv: {
    const Value quotient = floorDivide(LLVM::SubOp::create(*this, lhs, integer(1)), rhs);
    return LLVM::AddOp::create(*this, quotient, integer(1));
  }
  default:
    return LLVM::SubOp::create(*this, lhs, LLVM::MulOp::create(*this, floorDivide(lhs, rhs), rhs));
  }
}

LLVM::GlobalOp LlvmBuilder::declareGlobal(StringRef name, Type type) {
  auto atTop = ImplicitLocOpBuilder::atBlockBegin(target.getLoc(), target.getBody());
  return LLVM::GlobalOp::create(atTop, type, /*isConstant=*/true, LLVM::Linkage::External, name, Attribute());
}

LLVM::LLVMFuncOp LlvmBuilder::declareFunction(StringRef name, ArrayRef<Type> arguments, Type result) {
  LLVM::LLVMFuncOp &function = declared[name];
  auto atTop = ImplicitLocOpBuilder::atBlockBegin(target.getLoc(), target.getBody());
  if (!function)
    function = LLVM::LLVMFuncOp::create(
        atTop, name, LLVM::LLVMFunctionType::get(result ? result : LLVM::LLVMVoidType::get(getContext()), arguments));
  return function;
}

Value LlvmBuilder::callRuntime(StringRef name, ValueRange arguments, Type result) {
  auto call =
      LLVM::CallOp::create(*this, declareFunction(name, llvm::to_vector(arguments.getTypes()), result), arguments);
  return result ? call.getResult() : Value();
}

} // namespace fsdpc
