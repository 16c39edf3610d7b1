#include "dialects/compute/Compute.h"
#include "dialects/compute/Operators.h"

#include "mlir/IR/DialectImplementation.h"

#include <charconv>
#include <cmath>

using namespace mlir;

namespace fsdpc::compute {
namespace {

using Operands = SmallVectorImpl<OpAsmParser::UnresolvedOperand>;

ParseResult parseDimName(OpAsmParser &parser, IntegerAttr &number) {
  StringRef name;
  int64_t value = 0;
  if (parser.parseKeyword(&name))
    return failure();
  if (!name.consume_front("s") || name.getAsInteger(10, value))
    return parser.emitError(parser.getNameLoc(), "expected a dimension's name, such as s0");
  number = parser.getBuilder().getI64IntegerAttr(value);
  return success();
}

void printDimName(OpAsmPrinter &printer, Operation * /*op*/, IntegerAttr number) { printer << 's' << number.getInt(); }

ParseResult parseBinds(OpAsmParser &parser, DenseI64ArrayAttr &binds) {
  SmallVector<int64_t> numbers;
  const auto parseOne = [&]() -> ParseResult {
    IntegerAttr number;
    if (parseDimName(parser, number))
      return failure();
    numbers.push_back(number.getInt());
    return success();
  };
  if (parser.parseCommaSeparatedList(AsmParser::Delimiter::Square, parseOne))
    return failure();
  binds = parser.getBuilder().getDenseI64ArrayAttr(numbers);
  return success();
}

LogicalResult verifyBinds(CallOp call) {
  const ArrayRef<int64_t> binds = call.getBinds().value_or(ArrayRef<int64_t>());
  if (call.getNumResults() == 0)
    return binds.size() > 1 ? call.emitOpError("returns one integer, but binds ") << binds.size() << " dimensions"
                            : success();
  for (const int64_t number : binds) {
    const AffineExpr dim = getAffineSymbolExpr(number, call.getContext());
    if (llvm::none_of(call.getResults(), [&](Value each) { return llvm::is_contained(typeOf(each).getSizes(), dim); }))
      return call.emitOpError("binds s") << number << ", which is no size of a result";
  }
  return success();
}

ParseResult parseArgument(OpAsmParser &parser, Attribute &argument, Operands &inputs);

ParseResult parseArguments(OpAsmParser &parser, SmallVectorImpl<Attribute> &arguments, Operands &inputs) {
  return parser.parseCommaSeparatedList([&] { return parseArgument(parser, arguments.emplace_back(), inputs); });
}

ParseResult parseArgument(OpAsmParser &parser, Attribute &argument, Operands &inputs) {
  Builder &builder = parser.getBuilder();
  OpAsmParser::UnresolvedOperand input;
  if (auto parsed = parser.parseOptionalOperand(input); parsed.has_value()) {
    inputs.push_back(input);
    argument = builder.getAttr<OperandAttr>();
    return *parsed;
  }
  if (succeeded(parser.parseOptionalKeyword("none"))) {
    argument = builder.getUnitAttr();
    return success();
  }
  if (succeeded(parser.parseOptionalKeyword("size"))) {
    SizeAttr size;
    if (parser.parseLParen() || parseSizeAttr(parser, size))
      return failure();
    argument = size;
    return parser.parseRParen();
  }
  if (succeeded(parser.parseOptionalLSquare())) {
    SmallVector<Attribute> items;
    if (failed(parser.parseOptionalRSquare()) && (parseArguments(parser, items, inputs) || parser.parseRSquare()))
      return failure();
    argument = builder.getArrayAttr(items);
    return success();
  }
  return parser.parseAttribute(argument);
}

/// The shortest decimal that reads back exactly, with the point that MLIR needs.
std::string formatReal(double value) {
  std::array<char, 32> buffer{};
  std::string text(buffer.data(), std::to_chars(buffer.data(), buffer.data() + buffer.size(), value).ptr);
  if (text.find('.') == std::string::npos)
    text.insert(std::min(text.find('e'), text.size()), ".0");
  return text;
}

void printArguments(OpAsmPrinter &printer, ArrayAttr arguments, ValueRange &inputs) {
  llvm::interleaveComma(arguments, printer, [&](Attribute argument) {
    if (isa<OperandAttr>(argument)) {
      printer << inputs.front();
      inputs = inputs.drop_front();
    } else if (auto list = dyn_cast<ArrayAttr>(argument)) {
      printer << '[';
      printArguments(printer, list, inputs);
      printer << ']';
    } else if (isa<UnitAttr>(argument)) {
      printer << "none";
    } else if (auto size = dyn_cast<SizeAttr>(argument)) {
      printer.getStream() << "size(" << size.getExpr() << ')';
    } else if (auto real = dyn_cast<FloatAttr>(argument); real && std::isfinite(real.getValueAsDouble())) {
      printer << formatReal(real.getValueAsDouble());
    } else if (isa<FloatAttr>(argument)) {
      printer << argument;
    } else {
      printer.printAttributeWithoutType(argument);
    }
  });
}

/// Counts the places for tensors, and fails at an argument that no schema can take.
LogicalResult checkArguments(CallOp call, ArrayAttr arguments, size_t &places) {
  for (const Attribute argument : arguments) {
    places += isa<OperandAttr>(argument) ? 1 : 0;
    auto list = dyn_cast<ArrayAttr>(argument);
    if (list && failed(checkArguments(call, list, places)))
      return failure();
    auto dtype = dyn_cast<TypeAttr>(argument);
    auto integer = dyn_cast<IntegerAttr>(argument);
    const bool isValid = isa<OperandAttr, ArrayAttr, UnitAttr, SizeAttr, BoolAttr, FloatAttr, StringAttr>(argument) ||
                         (integer && integer.getType().isSignlessInteger(64)) ||
                         (dtype && !getDtypeName(dtype.getValue()).empty());
    if (!isValid)
      return call.emitOpError("cannot pass ") << argument << " to an operator";
  }
  return success();
}

ParseResult parseDestinations(OpAsmParser &parser, Operands &destinations, SmallVectorImpl<int64_t> &results) {
  int64_t result = 0;
  return parser.parseCommaSeparatedList(AsmParser::Delimiter::Paren, [&]() -> ParseResult {
    ++result;
    if (succeeded(parser.parseOptionalKeyword("_")))
      return success();
    results.push_back(result - 1);
    return parser.parseOperand(destinations.emplace_back());
  });
}

} // namespace

ParseResult parseSizeAttr(OpAsmParser &parser, SizeAttr &size) {
  AffineExpr expr;
  if (parseSize(parser, expr))
    return failure();
  size = SizeAttr::get(parser.getContext(), expr);
  return success();
}

void printSizeAttr(OpAsmPrinter &printer, Operation * /*op*/, SizeAttr size) { printer.getStream() << size.getExpr(); }

void ComputeDialect::initialize() {
  registerTypesAndAttributes();
  addOperations<DimOp, CallOp, ViewOp>();
}

LogicalResult DimOp::verify() {
  DimOp previous;
  for (Operation *op = (*this)->getPrevNode(); op != nullptr && !previous; op = op->getPrevNode())
    previous = dyn_cast<DimOp>(op);
  const uint64_t next = previous ? previous.getNumber() + 1 : 0;
  if (getNumber() != next)
    return emitOpError("declares s") << getNumber() << " where s" << next << " comes next";
  if (previous && (previous.getComputed() || previous.isDerived()) && !getComputed() && !isDerived())
    return emitOpError("is a dimension of the batch, and must come before the computed ones");
  if (int{getComputed()} + int{getAxis().has_value()} + int{getOne().has_value()} > 1 || !getOne() != !getOther())
    return emitOpError("can only be one of computed, an index and a minimum of two sizes");
  for (const SizeAttr size : {getOneAttr(), getOtherAttr()})
    if (size && size.getExpr()
                    .walk([&](AffineExpr part) {
                      auto dim = dyn_cast<AffineSymbolExpr>(part);
                      return dim && dim.getPosition() >= getNumber() ? WalkResult::interrupt() : WalkResult::advance();
                    })
                    .wasInterrupted())
      return emitOpError("is a minimum of sizes that come after it");
  const int64_t low = getLowAttr().getInt();
  const int64_t high = getHighAttr().getInt();
  if ((low < 0 && !getComputed()) || low > high)
    return emitOpError("has the range ") << low << " to " << high << ", which is empty or starts below 0";
  if (const IntegerAttr step = getStepAttr();
      step && (getComputed() || step.getInt() < 1 || low % step.getInt() != 0 || high % step.getInt() != 0))
    return emitOpError("has the step ") << step.getInt() << ", but is computed or has bounds that are no multiples";
  return success();
}

AffineExpr ViewOp::getOffsetElements() {
  return getOffsetAttr() ? getOffsetAttr().getExpr() : getAffineConstantExpr(0, getContext());
}

void CallOp::build(OpBuilder &builder, OperationState &state, TypeRange results, StringRef callee, ArrayAttr arguments,
                   ValueRange inputs) {
  build(builder, state, results, callee, arguments, inputs, {}, nullptr, nullptr, nullptr, nullptr, nullptr);
}

void CallOp::build(OpBuilder &builder, OperationState &state, StringRef callee, ValueRange inputs, Type result) {
  const SmallVector<Attribute> places(inputs.size(), builder.getAttr<OperandAttr>());
  build(builder, state, result, callee, builder.getArrayAttr(places), inputs);
}

Value CallOp::getDestination(unsigned result) {
  const ArrayRef<int64_t> results = getDestinationResults().value_or(ArrayRef<int64_t>());
  const auto *found = llvm::find(results, result);
  return found == results.end() ? Value() : getDestinations()[found - results.begin()];
}

void CallOp::setDestination(unsigned result, Value destination) {
  SmallVector<Value> destinations;
  SmallVector<int64_t> results;
  for (const unsigned each : llvm::seq(getNumResults())) {
    if (const Value value = each == result ? destination : getDestination(each)) {
      destinations.push_back(value);
      results.push_back(each);
    }
  }
  getDestinationsMutable().assign(destinations);
  setDestinationResults(results);
}

void CallOp::getEffects(SmallVectorImpl<MemoryEffects::EffectInstance> &effects) {
  if (isFence())
    effects.emplace_back(MemoryEffects::Write::get());
  for (OpOperand &destination : getDestinationsMutable())
    effects.emplace_back(MemoryEffects::Write::get(), &destination);
  // Planned results sit in storage that is used again, so equal calls are no longer the same value.
  if (getOffsetsAttr())
    effects.emplace_back(MemoryEffects::Write::get());
}

LogicalResult CallOp::verify() {
  size_t places = 0;
  if (failed(checkArguments(*this, getArguments(), places)))
    return failure();
  if (places != getInputs().size())
    return emitOpError("has ") << getInputs().size() << " inputs, but places for " << places;
  const ArrayRef<int64_t> results = getDestinationResults().value_or(ArrayRef<int64_t>());
  if (results.size() != getDestinations().size())
    return emitOpError("has ") << getDestinations().size() << " destinations for " << results.size() << " results";
  for (auto [result, destination] : llvm::zip_equal(results, getDestinations()))
    if (result < 0 || std::cmp_greater_equal(result, getNumResults()) ||
        getResult(result).getType() != destination.getType())
      return emitOpError("has no result ") << result << " of its destination's type";
  return success(succeeded(verifyBinds(*this)) && succeeded(verifySignature(*this)));
}

ParseResult CallOp::parse(OpAsmParser &parser, OperationState &state) {
  Builder &builder = parser.getBuilder();
  auto &properties = state.getOrAddProperties<Properties>();
  SmallVector<Attribute> arguments;
  SmallVector<OpAsmParser::UnresolvedOperand> inputs;
  SmallVector<OpAsmParser::UnresolvedOperand> destinations;
  SmallVector<int64_t> destinationResults;
  SmallVector<Type> inputTypes;

  if (parser.parseAttribute(properties.callee, builder.getNoneType()) || parser.parseLParen())
    return failure();
  if (failed(parser.parseOptionalRParen()) && (parseArguments(parser, arguments, inputs) || parser.parseRParen()))
    return failure();
  if (succeeded(parser.parseOptionalKeyword("into")) && parseDestinations(parser, destinations, destinationResults))
    return failure();
  if (succeeded(parser.parseOptionalKeyword("random")) &&
      parser.parseAttribute(properties.randomKey, builder.getI64Type()))
    return failure();
  if (succeeded(parser.parseOptionalKeyword("binds")) && parseBinds(parser, properties.binds))
    return failure();
  if (succeeded(parser.parseOptionalKeyword("if")) && parseSizeAttr(parser, properties.condition))
    return failure();
  if (succeeded(parser.parseOptionalKeyword("at")) && parser.parseCustomAttributeWithFallback(properties.offsets))
    return failure();
  if (parser.parseOptionalAttrDict(state.attributes) || parser.parseColon() || parser.parseLParen())
    return failure();
  if (failed(parser.parseOptionalRParen()) && (parseTensors(parser, inputTypes) || parser.parseRParen()))
    return failure();
  if (succeeded(parser.parseOptionalArrow()) && parseTensors(parser, state.types))
    return failure();

  if (parser.resolveOperands(inputs, inputTypes, parser.getNameLoc(), state.operands))
    return failure();
  for (auto [result, destination] : llvm::zip_equal(destinationResults, destinations)) {
    if (std::cmp_greater_equal(result, state.types.size()))
      return parser.emitError(destination.location, "there is no result for this destination");
    if (parser.resolveOperand(destination, state.types[result], state.operands))
      return failure();
  }
  properties.arguments = builder.getArrayAttr(arguments);
  if (!destinations.empty())
    properties.destinationResults = builder.getDenseI64ArrayAttr(destinationResults);
  properties.operandSegmentSizes = {static_cast<int32_t>(inputs.size()), static_cast<int32_t>(destinations.size())};
  return success();
}

void CallOp::print(OpAsmPrinter &printer) {
  ValueRange inputs = getInputs();
  printer << ' ' << getCalleeAttr() << '(';
  printArguments(printer, getArguments(), inputs);
  printer << ')';
  if (!getDestinations().empty()) {
    printer << " into(";
    llvm::interleaveComma(llvm::seq(getNumResults()), printer, [&](unsigned result) {
      if (const Value destination = getDestination(result))
        printer << destination;
      else
        printer << '_';
    });
    printer << ')';
  }
  if (getRandomKeyAttr())
    printer << " random " << getRandomKeyAttr().getInt();
  if (getBindsAttr()) {
    llvm::interleaveComma(getBindsAttr().asArrayRef(), printer << " binds [",
                          [&](int64_t number) { printer << 's' << number; });
    printer << ']';
  }
  if (getConditionAttr())
    printSizeAttr(printer << " if ", *this, getConditionAttr());
  if (getOffsetsAttr())
    (printer << " at ").printStrippedAttrOrType(getOffsetsAttr());
  printer.printOptionalAttrDict((*this)->getDiscardableAttrDictionary().getValue());
  printTensors(printer << " : (", getInputs().getTypes());
  printer << ')';
  if (getNumResults() != 0)
    printTensors(printer << " -> ", getResultTypes());
}

} // namespace fsdpc::compute

#include "dialects/compute/ComputeDialect.cpp.inc"
#define GET_OP_CLASSES
#include "dialects/compute/ComputeOps.cpp.inc"
