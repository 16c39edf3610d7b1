#include "dialects/compute/Compute.h"

#include "schema/Dtype.h"

#include "mlir/IR/DialectImplementation.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/ADT/TypeSwitch.h"
#include "llvm/Support/ScopedPrinter.h"

#include <cstring>

using namespace mlir;

#define GET_TYPEDEF_CLASSES
#include "dialects/compute/ComputeTypes.cpp.inc"
#define GET_ATTRDEF_CLASSES
#include "dialects/compute/ComputeAttrs.cpp.inc"

namespace fsdpc::compute {
namespace {

ParseResult parseSizes(AsmParser &parser, SmallVectorImpl<AffineExpr> &sizes) {
  return parser.parseCommaSeparatedList(AsmParser::Delimiter::Square,
                                        [&] { return parseSize(parser, sizes.emplace_back()); });
}

void printSizes(AsmPrinter &printer, ArrayRef<AffineExpr> sizes) {
  printer << '[';
  llvm::interleaveComma(sizes, printer.getStream());
  printer << ']';
}

} // namespace

void ComputeDialect::registerTypesAndAttributes() {
  addTypes<TensorType>();
  addAttributes<SizeAttr, OperandAttr>();
}

// Ops print tensor types bare, so the angle brackets of the full form are the dialect's.
Type ComputeDialect::parseType(DialectAsmParser &parser) const {
  if (parser.parseKeyword(TensorType::getMnemonic()) || parser.parseLess())
    return {};
  const Type type = TensorType::parse(parser);
  return type && succeeded(parser.parseGreater()) ? type : Type();
}

void ComputeDialect::printType(Type type, DialectAsmPrinter &printer) const {
  printer << TensorType::getMnemonic() << '<';
  cast<TensorType>(type).print(printer);
  printer << '>';
}

ParseResult parseSize(AsmParser &parser, AffineExpr &size) {
  // The parser wants a list of all names. A program may have thousands, so it gets those that the expression has.
  const char *start = parser.getCurrentLocation().getPointer();
  SmallVector<std::pair<StringRef, AffineExpr>> symbols;
  for (StringRef rest(start, std::strcspn(start, ",:]>{%\n")); rest.contains('s');) {
    rest = rest.drop_front(rest.find('s'));
    const StringRef name = rest.take_front(rest.find_if_not(llvm::isDigit, 1));
    if (uint16_t number = 0; llvm::to_integer(name.drop_front(), number, 10))
      symbols.emplace_back(name, getAffineSymbolExpr(number, parser.getContext()));
    rest = rest.drop_front(name.size());
  }
  return parser.parseAffineExpr(symbols, size);
}

ParseResult parseTensors(AsmParser &parser, SmallVectorImpl<Type> &types) {
  return parser.parseCommaSeparatedList([&] { return failure(!types.emplace_back(TensorType::parse(parser))); });
}

void printTensors(AsmPrinter &printer, TypeRange types) {
  llvm::interleaveComma(types, printer, [&](Type type) { cast<TensorType>(type).print(printer); });
}

StringRef getDtypeName(Type elementType) {
  const schema::DtypeInfo *info = schema::findDtype(&schema::DtypeInfo::mlir, llvm::to_string(elementType));
  return info != nullptr ? info->name : "";
}

TensorType getNumberType(MLIRContext *context) {
  return TensorType::get(Float64Type::get(context), ArrayRef<int64_t>());
}

TensorType TensorType::get(Type elementType, ArrayRef<int64_t> shape) {
  return get(elementType.getContext(), elementType, getAffineConstantExprs(shape, elementType.getContext()), {});
}

LogicalResult TensorType::verify(function_ref<InFlightDiagnostic()> emitError, Type elementType,
                                 ArrayRef<AffineExpr> sizes, ArrayRef<AffineExpr> customStrides) {
  if (getDtypeName(elementType).empty())
    return emitError() << "tensors cannot hold " << elementType;
  if (!customStrides.empty() && customStrides.size() != sizes.size())
    return emitError() << "tensor has " << sizes.size() << " sizes but " << customStrides.size() << " strides";
  for (const AffineExpr expr : llvm::concat<const AffineExpr>(sizes, customStrides))
    if (auto constant = dyn_cast<AffineConstantExpr>(expr); constant && constant.getValue() < 0)
      return emitError() << "tensor has the negative size or stride " << constant.getValue();
  return success();
}

Type TensorType::parse(AsmParser &parser) {
  const SMLoc start = parser.getCurrentLocation();
  Type elementType;
  SmallVector<AffineExpr> sizes;
  SmallVector<AffineExpr> strides;
  if (parser.parseType(elementType) || parseSizes(parser, sizes))
    return {};
  if (succeeded(parser.parseOptionalKeyword("strides")) && parseSizes(parser, strides))
    return {};
  return parser.getChecked<TensorType>(start, parser.getContext(), elementType, ArrayRef(sizes), ArrayRef(strides));
}

void TensorType::print(AsmPrinter &printer) const {
  printer << getElementType();
  printSizes(printer, getSizes());
  if (!isRowMajor())
    printSizes(printer << " strides ", getCustomStrides());
}

SmallVector<AffineExpr> TensorType::getStrides() const {
  if (!isRowMajor())
    return llvm::to_vector(getCustomStrides());
  const ArrayRef<AffineExpr> sizes = getSizes();
  SmallVector<AffineExpr> strides(sizes.size(), getAffineConstantExpr(1, getContext()));
  for (size_t axis = sizes.size(); axis-- > 1;)
    strides[axis - 1] = axis + 1 == sizes.size() ? sizes[axis] : strides[axis] * sizes[axis];
  return strides;
}

bool TensorType::isStatic() const {
  return llvm::all_of(llvm::concat<const AffineExpr>(getSizes(), getCustomStrides()),
                      llvm::IsaPred<AffineConstantExpr>);
}

SmallVector<int64_t> TensorType::getShape() const {
  return llvm::map_to_vector(getSizes(), [](AffineExpr size) { return cast<AffineConstantExpr>(size).getValue(); });
}

int64_t TensorType::getNumElements() const { return llvm::product_of(getShape()); }

int64_t TensorType::getElementBytes() const {
  if (auto complex = dyn_cast<ComplexType>(getElementType()))
    return complex.getElementType().getIntOrFloatBitWidth() / 4;
  return (getElementType().getIntOrFloatBitWidth() + 7) / 8;
}

Attribute SizeAttr::parse(AsmParser &parser, Type /*type*/) {
  AffineExpr expr;
  if (parser.parseLess() || parseSize(parser, expr) || parser.parseGreater())
    return {};
  return get(parser.getContext(), expr);
}

void SizeAttr::print(AsmPrinter &printer) const { printer.getStream() << '<' << getExpr() << '>'; }

} // namespace fsdpc::compute
