// The dialect's registration and syntax.

#include "dialects/fsdp/Transfers.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/IR/DialectImplementation.h"
#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;

namespace fsdpc::fsdp {
namespace {

ParseResult parseVersion(OpAsmParser &parser, IntegerAttr &version) {
  if (parser.parseAttribute(version, parser.getBuilder().getI64Type()))
    return failure();
  if (version.getInt() < 1 || version.getInt() > kFormatVersion)
    return parser.emitError(parser.getNameLoc(), "this model has format version ")
           << version.getInt() << ", but this release of fsdpc reads versions 1 to " << kFormatVersion;
  return success();
}

void printVersion(OpAsmPrinter &printer, Operation * /*op*/, IntegerAttr version) { printer << version.getInt(); }

ParseResult parseTensor(OpAsmParser &parser, TypeAttr &attribute) {
  const Type type = compute::TensorType::parse(parser);
  if (type)
    attribute = TypeAttr::get(type);
  return failure(!type);
}

void printTensor(OpAsmPrinter &printer, Operation * /*op*/, TypeAttr type) {
  compute::printTensors(printer, type.getValue());
}

ParseResult parseMeshAxes(OpAsmParser &parser, ArrayAttr &axes, DenseI64ArrayAttr &sizes) {
  SmallVector<StringRef> names;
  SmallVector<int64_t> numbers;
  const auto parseAxis = [&]() -> ParseResult {
    return failure(parser.parseKeyword(&names.emplace_back()) || parser.parseEqual() ||
                   parser.parseInteger(numbers.emplace_back()));
  };
  if (parser.parseCommaSeparatedList(AsmParser::Delimiter::Square, parseAxis))
    return failure();
  axes = parser.getBuilder().getStrArrayAttr(names);
  sizes = parser.getBuilder().getDenseI64ArrayAttr(numbers);
  return success();
}

void printMeshAxes(OpAsmPrinter &printer, Operation * /*op*/, ArrayAttr axes, DenseI64ArrayAttr sizes) {
  printer << '[';
  llvm::interleaveComma(llvm::zip(axes.getAsValueRange<StringAttr>(), sizes.asArrayRef()), printer,
                        [&](const auto &axis) { printer << std::get<0>(axis) << " = " << std::get<1>(axis); });
  printer << ']';
}

/// A host's number, or a row-major tensor of constant shape.
ParseResult parseStored(OpAsmParser &parser, Type &type) {
  const SMLoc start = parser.getCurrentLocation();
  if (parser.parseType(type))
    return failure();
  if (failed(parser.parseOptionalLSquare()))
    return success();
  SmallVector<AffineExpr> sizes;
  const auto parseSize = [&] { return compute::parseSize(parser, sizes.emplace_back()); };
  if (failed(parser.parseOptionalRSquare()) && (parser.parseCommaSeparatedList(parseSize) || parser.parseRSquare()))
    return failure();
  type =
      parser.getChecked<compute::TensorType>(start, parser.getContext(), type, ArrayRef(sizes), ArrayRef<AffineExpr>());
  return failure(!type);
}

void printStored(OpAsmPrinter &printer, Operation * /*op*/, Type type) {
  if (isa<compute::TensorType>(type))
    compute::printTensors(printer, type);
  else
    printer << type;
}

ParseResult parseName(OpAsmParser &parser, StringAttr &name) {
  std::string text;
  if (parser.parseKeywordOrString(&text))
    return failure();
  name = parser.getBuilder().getStringAttr(text);
  return success();
}

void printName(OpAsmPrinter &printer, Operation * /*op*/, StringAttr name) { printer << name; }

ParseResult parseStateName(OpAsmParser &parser, StringAttr &symbol, StringAttr &key, FlatSymbolRefAttr &parameter) {
  const Type none = parser.getBuilder().getNoneType();
  if (parser.parseAttribute(key, none) || parser.parseKeyword("of") || parser.parseAttribute(parameter, none))
    return failure();
  symbol = StateOp::symbolFor(parameter, key);
  return success();
}

void printStateName(OpAsmPrinter &printer, Operation * /*op*/, StringAttr /*symbol*/, StringAttr key,
                    FlatSymbolRefAttr parameter) {
  printer << key << " of " << parameter;
}

ParseResult parseBody(OpAsmParser &parser, Region &body) {
  SmallVector<OpAsmParser::Argument> arguments;
  const auto parseArgument = [&]() -> ParseResult {
    OpAsmParser::Argument &argument = arguments.emplace_back();
    if (parser.parseArgument(argument) || parser.parseColon())
      return failure();
    argument.type = compute::TensorType::parse(parser);
    return failure(!argument.type);
  };
  if (parser.parseCommaSeparatedList(AsmParser::Delimiter::OptionalParen, parseArgument) ||
      parser.parseRegion(body, arguments))
    return failure();
  if (body.empty())
    body.emplaceBlock();
  return success();
}

void printBody(OpAsmPrinter &printer, Operation * /*op*/, Region &body) {
  if (body.getNumArguments() > 0) {
    printer << '(';
    llvm::interleaveComma(body.getArguments(), printer, [&](Value argument) {
      printer << argument << ": ";
      compute::printTensors(printer, argument.getType());
    });
    printer << ") ";
  }
  printer.printRegion(body, /*printEntryBlockArgs=*/false);
}

ParseResult parseAwaited(OpAsmParser &parser, Type &pending, SmallVectorImpl<Type> &values) {
  pending = PendingType::parse(parser);
  if (pending)
    llvm::append_range(values, cast<PendingType>(pending).getTypes());
  return failure(!pending);
}

void printAwaited(OpAsmPrinter &printer, Operation * /*op*/, PendingType pending, TypeRange /*values*/) {
  pending.print(printer);
}

} // namespace

Type PendingType::parse(AsmParser &parser) {
  SmallVector<Type> types;
  if (parser.parseLess())
    return {};
  if (failed(parser.parseOptionalGreater()) && (compute::parseTensors(parser, types) || parser.parseGreater()))
    return {};
  return get(parser.getContext(), types);
}

void PendingType::print(AsmPrinter &printer) const {
  compute::printTensors(printer << '<', getTypes());
  printer << '>';
}

} // namespace fsdpc::fsdp

#include "dialects/fsdp/FsdpDialect.cpp.inc"
#include "dialects/fsdp/FsdpEnums.cpp.inc"
#include "dialects/fsdp/FsdpInterfaces.cpp.inc"
#define GET_TYPEDEF_CLASSES
#include "dialects/fsdp/FsdpTypes.cpp.inc"
#define GET_OP_CLASSES
#include "dialects/fsdp/FsdpOps.cpp.inc"

void fsdpc::fsdp::FsdpDialect::initialize() {
  addTypes<PendingType>();
  addOperations<
#define GET_OP_LIST
#include "dialects/fsdp/FsdpOps.cpp.inc"
      >();
}
