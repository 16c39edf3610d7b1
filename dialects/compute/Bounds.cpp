#include "dialects/compute/Bounds.h"

#include "llvm/Support/MathExtras.h"

using namespace mlir;

namespace fsdpc::compute {
namespace {

// Far above any real tensor, and low enough that sums of many stay in range.
constexpr int64_t kLargestSize = int64_t{1} << 50;

std::optional<int64_t> multiply(int64_t a, int64_t b) {
  int64_t product = 0;
  if (llvm::MulOverflow(a, b, product) != 0 || product > kLargestSize || product < -kLargestSize)
    return std::nullopt;
  return product;
}

std::optional<int64_t> apply(AffineExprKind kind, int64_t a, int64_t b) {
  switch (kind) {
  case AffineExprKind::Add:
    return multiply(a + b, 1);
  case AffineExprKind::Mul:
    return multiply(a, b);
  case AffineExprKind::FloorDiv:
    return llvm::divideFloorSigned(a, b);
  case AffineExprKind::CeilDiv:
    return llvm::divideCeilSigned(a, b);
  default:
    return llvm::mod(a, b);
  }
}

} // namespace

Bounds::Bounds(ModuleOp module) {
  for (auto dim : module.getOps<DimOp>()) {
    dims.push_back({dim.getLowAttr().getInt(), dim.getHighAttr().getInt()});
    computed.push_back(dim.getComputed());
    derived.push_back(dim.isDerived());
  }
}

Bounds Bounds::typicalOf(ModuleOp module) {
  Bounds bounds(module);
  for (auto [range, dim] : llvm::zip_equal(bounds.dims, module.getOps<DimOp>()))
    if (const IntegerAttr typical = dim.getTypicalAttr())
      range.high = std::clamp(typical.getInt(), range.low, range.high);
  return bounds;
}

bool Bounds::dependsOn(AffineExpr size, const llvm::BitVector &some) {
  return llvm::any_of(some.set_bits(), [&](unsigned dim) { return size.isFunctionOfSymbol(dim); });
}

SmallVector<unsigned> Bounds::findComputedIn(Operation *op) const {
  SmallVector<unsigned> found;
  if (computed.none())
    return found;
  const auto addDims = [&](AffineExpr size) {
    size.walk([&](AffineExpr part) {
      if (auto dim = dyn_cast<AffineSymbolExpr>(part); dim && isComputed(dim.getPosition()))
        found.push_back(dim.getPosition());
    });
  };
  const auto addDimsOf = [&](Type type) {
    if (auto tensor = dyn_cast<TensorType>(type))
      llvm::for_each(llvm::concat<const AffineExpr>(tensor.getSizes(), tensor.getCustomStrides()), addDims);
  };
  for (const Type type : op->getResultTypes())
    addDimsOf(type);
  if (auto call = dyn_cast<CallOp>(op); call && call.getBindsAttr())
    llvm::erase_if(found, [&](unsigned dim) { return llvm::is_contained(call.getBindsAttr().asArrayRef(), dim); });
  for (const Type type : op->getOperandTypes())
    addDimsOf(type);
  op->getAttrDictionary().walk([&](SizeAttr size) { addDims(size.getExpr()); });
  return found;
}

Bounds Bounds::atLargestBatch() const {
  Bounds largest = *this;
  for (Interval &dim : largest.dims)
    dim.low = dim.high;
  return largest;
}

std::optional<Bounds::Interval> Bounds::getInterval(AffineExpr size) const {
  if (auto constant = dyn_cast<AffineConstantExpr>(size)) {
    auto value = multiply(constant.getValue(), 1);
    return value ? std::optional(Interval{*value, *value}) : std::nullopt;
  }
  if (auto symbol = dyn_cast<AffineSymbolExpr>(size))
    return symbol.getPosition() < dims.size() ? std::optional(dims[symbol.getPosition()]) : std::nullopt;
  auto binary = dyn_cast<AffineBinaryOpExpr>(size);
  auto lhs = binary ? getInterval(binary.getLHS()) : std::nullopt;
  auto rhs = binary ? getInterval(binary.getRHS()) : std::nullopt;
  if (!lhs || !rhs)
    return std::nullopt;
  const AffineExprKind kind = size.getKind();
  if (kind != AffineExprKind::Add && kind != AffineExprKind::Mul && rhs->low < 1)
    return std::nullopt;
  if (kind == AffineExprKind::Mod && (lhs->low != lhs->high || rhs->low != rhs->high))
    return Interval{0, rhs->high - 1};

  // The other operators are monotonic in each operand, so their extremes lie at the corners.
  Interval result{kLargestSize, -kLargestSize};
  for (const int64_t a : {lhs->low, lhs->high}) {
    for (const int64_t b : {rhs->low, rhs->high}) {
      auto corner = apply(kind, a, b);
      if (!corner)
        return std::nullopt;
      result = {std::min(result.low, *corner), std::max(result.high, *corner)};
    }
  }
  return result;
}

std::optional<int64_t> Bounds::getMaxBytes(TensorType type) const {
  int64_t lastElement = 0;
  bool isEmpty = false;
  for (auto [sizeExpr, strideExpr] : llvm::zip_equal(type.getSizes(), type.getStrides())) {
    auto size = getInterval(sizeExpr);
    auto stride = getInterval(strideExpr);
    auto reach = size && stride ? multiply(size->high - 1, stride->high) : std::nullopt;
    if (!size || !reach)
      return std::nullopt;
    isEmpty |= size->high <= 0;
    lastElement += *reach;
  }
  return isEmpty ? 0 : multiply(lastElement + 1, type.getElementBytes());
}

} // namespace fsdpc::compute
