#include "passes/analysis/Calls.h"

#include "passes/analysis/Aliases.h"
#include "passes/analysis/Indexing.h"

using namespace mlir;

namespace fsdpc {
namespace {

size_t countTensors(ArrayRef<Attribute> arguments) {
  size_t count = 0;
  for (const Attribute argument : arguments) {
    auto list = dyn_cast<ArrayAttr>(argument);
    count += list ? countTensors(list.getValue()) : size_t{isa<compute::OperandAttr>(argument)};
  }
  return count;
}

bool isRowMajor(const Strided &tensor) {
  const auto order = findDenseOrder(tensor);
  return order && llvm::is_sorted(*order);
}

} // namespace

Attribute argumentOf(compute::CallOp call, size_t number) {
  const ArrayAttr arguments = call.getArguments();
  return number < arguments.size() && !isa<UnitAttr>(arguments[number]) ? arguments[number] : nullptr;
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

Value tensorOf(compute::CallOp call, size_t number) {
  if (!isa_and_present<compute::OperandAttr>(argumentOf(call, number)))
    return nullptr;
  return call.getInputs()[countTensors(call.getArguments().getValue().take_front(number))];
}

std::optional<size_t> dimOf(Attribute argument, size_t rank) {
  auto list = dyn_cast_if_present<ArrayAttr>(argument);
  const std::optional<int64_t> dim = integerOf(list && list.size() == 1 ? list[0] : argument);
  const auto count = static_cast<int64_t>(rank);
  return dim && *dim >= -count && *dim < count ? std::optional<size_t>((*dim + count) % count) : std::nullopt;
}

bool isPlain(compute::CallOp call) {
  return call.getDestinations().empty() && !call.getOffsetsAttr() && !call.getRandomKeyAttr();
}

OpResult findWholeResult(Value tensor) {
  const Strided seen(tensor);
  if (!seen.base.getDefiningOp<compute::CallOp>() || seen.offset != 0)
    return nullptr;
  const Strided whole(seen.base);
  return isRowMajor(seen) && isRowMajor(whole) && productOf(seen.sizes) == productOf(whole.sizes)
             ? cast<OpResult>(seen.base)
             : nullptr;
}

compute::CallOp findProducer(Value tensor, StringRef callee) {
  const OpResult result = tensor ? findWholeResult(tensor) : nullptr;
  auto call = result && result.getResultNumber() == 0 ? cast<compute::CallOp>(result.getOwner()) : nullptr;
  return call && call.getCallee() == callee && isPlain(call) ? call : nullptr;
}

compute::CallOp findOnlyConsumer(Value tensor, StringRef callee) {
  const SmallVector<OpOperand *> uses = getConsumers(tensor);
  auto call = uses.size() == 1 ? dyn_cast<compute::CallOp>(uses[0]->getOwner()) : nullptr;
  return call && call.getCallee() == callee && isPlain(call) && call.getNumResults() > 0 ? call : nullptr;
}

compute::CallOp createCall(OpBuilder &builder, Location loc, StringRef callee, ArrayRef<CallArgument> arguments,
                           TypeRange results) {
  SmallVector<Attribute> places;
  SmallVector<Value> inputs;
  for (const CallArgument &argument : arguments) {
    const Value *tensor = std::get_if<Value>(&argument);
    if (tensor == nullptr)
      places.push_back(std::get<Attribute>(argument));
    else
      places.push_back(*tensor ? Attribute(builder.getAttr<compute::OperandAttr>()) : builder.getUnitAttr());
    if (tensor != nullptr && *tensor)
      inputs.push_back(*tensor);
  }
  return compute::CallOp::create(builder, loc, results, callee, builder.getArrayAttr(places), inputs, {}, nullptr,
                                 nullptr, nullptr);
}

Value createView(OpBuilder &builder, Value tensor, Type type) {
  return tensor.getType() == type ? tensor
                                  : Value(compute::ViewOp::create(builder, tensor.getLoc(), type, tensor, nullptr));
}

} // namespace fsdpc
