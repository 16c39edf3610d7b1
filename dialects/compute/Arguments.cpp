#include "dialects/compute/Arguments.h"

using namespace mlir;

namespace fsdpc::compute {
namespace {

size_t countTensors(ArrayRef<Attribute> arguments) {
  size_t count = 0;
  for (const Attribute argument : arguments) {
    auto list = dyn_cast<ArrayAttr>(argument);
    count += list ? countTensors(list.getValue()) : size_t{isa<OperandAttr>(argument)};
  }
  return count;
}

size_t countTensorsBefore(CallOp call, size_t number) {
  return countTensors(call.getArguments().getValue().take_front(number));
}

} // namespace

Attribute argumentOf(CallOp call, size_t number) {
  const ArrayAttr arguments = call.getArguments();
  return number < arguments.size() && !isa<UnitAttr>(arguments[number]) ? arguments[number] : nullptr;
}

OpOperand *operandOf(CallOp call, size_t number) {
  const bool isTensor = isa_and_present<OperandAttr>(argumentOf(call, number));
  return isTensor ? &call->getOpOperand(countTensorsBefore(call, number)) : nullptr;
}

Value tensorOf(CallOp call, size_t number) {
  const OpOperand *operand = operandOf(call, number);
  return operand == nullptr ? Value() : operand->get();
}

OperandRange tensorsOf(CallOp call, size_t number) {
  return call.getInputs().take_front(countTensorsBefore(call, number + 1)).drop_front(countTensorsBefore(call, number));
}

std::optional<int64_t> integerOf(Attribute argument) {
  auto integer = dyn_cast_if_present<IntegerAttr>(argument);
  if (!integer)
    return std::nullopt;
  return isa<BoolAttr>(argument) ? int64_t{cast<BoolAttr>(argument).getValue()} : integer.getInt();
}

std::optional<double> realOf(Attribute argument) {
  if (auto real = dyn_cast_if_present<FloatAttr>(argument))
    return real.getValueAsDouble();
  return integerOf(argument);
}

std::optional<size_t> dimOf(Attribute argument, size_t rank) {
  auto list = dyn_cast_if_present<ArrayAttr>(argument);
  const std::optional<int64_t> dim = integerOf(list && list.size() == 1 ? list[0] : argument);
  const auto count = static_cast<int64_t>(rank);
  return dim && *dim >= -count && *dim < count ? std::optional<size_t>((*dim + count) % count) : std::nullopt;
}

CallOp createCall(OpBuilder &builder, Location loc, StringRef callee, ArrayRef<CallArgument> arguments,
                  TypeRange results) {
  SmallVector<Attribute> places;
  SmallVector<Value> inputs;
  for (const CallArgument &argument : arguments) {
    const Value *tensor = std::get_if<Value>(&argument);
    if (tensor == nullptr)
      places.push_back(std::get<Attribute>(argument));
    else
      places.push_back(*tensor ? Attribute(builder.getAttr<OperandAttr>()) : builder.getUnitAttr());
    if (tensor != nullptr && *tensor)
      inputs.push_back(*tensor);
  }
  return CallOp::create(builder, loc, results, callee, builder.getArrayAttr(places), inputs);
}

void setArgument(CallOp call, size_t number, Attribute constant) {
  SmallVector<Attribute> arguments(call.getArguments().getValue());
  if (const size_t tensors = countTensors(arguments[number]))
    call.getInputsMutable().erase(countTensorsBefore(call, number), tensors);
  arguments[number] = constant;
  call.setArgumentsAttr(ArrayAttr::get(call.getContext(), arguments));
}

} // namespace fsdpc::compute
