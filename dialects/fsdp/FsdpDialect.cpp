// The dialect's registration and syntax.

#include "dialects/fsdp/Fsdp.h"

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

ParseResult parseTensorList(OpAsmParser &parser, SmallVectorImpl<Type> &types) {
  return compute::parseTensors(parser, types);
}

void printTensorList(OpAsmPrinter &printer, Operation * /*op*/, TypeRange types) {
  compute::printTensors(printer, types);
}

ParseResult parseStateList(OpAsmParser &parser, ArrayAttr &parameters, ArrayAttr &states) {
  SmallVector<Attribute> names;
  SmallVector<Attribute> kinds;
  const auto parseEntry = [&]() -> ParseResult {
    const std::optional<State> state = FieldParser<State>::parse(parser);
    FlatSymbolRefAttr name;
    if (!state || parser.parseKeyword("of") || parser.parseAttribute(name, parser.getBuilder().getNoneType()))
      return failure();
    names.push_back(name);
    kinds.push_back(StateAttr::get(parser.getContext(), *state));
    return success();
  };
  if (parser.parseCommaSeparatedList(AsmParser::Delimiter::Square, parseEntry))
    return failure();
  parameters = parser.getBuilder().getArrayAttr(names);
  states = parser.getBuilder().getArrayAttr(kinds);
  return success();
}

void printStateList(OpAsmPrinter &printer, Operation * /*op*/, ArrayAttr parameters, ArrayAttr states) {
  printer << '[';
  llvm::interleaveComma(llvm::zip(parameters, states.getAsValueRange<StateAttr>()), printer, [&](auto entry) {
    printer << stringifyState(std::get<1>(entry)) << " of " << std::get<0>(entry);
  });
  printer << ']';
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
