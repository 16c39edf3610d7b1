#include "passes/analysis/Polynomial.h"

using namespace mlir;

namespace fsdpc {
namespace {

bool isBefore(AffineExpr a, AffineExpr b) {
  if (a.getKind() != b.getKind())
    return a.getKind() < b.getKind();
  if (auto symbol = dyn_cast<AffineSymbolExpr>(a))
    return symbol.getPosition() < cast<AffineSymbolExpr>(b).getPosition();
  if (auto constant = dyn_cast<AffineConstantExpr>(a))
    return constant.getValue() < cast<AffineConstantExpr>(b).getValue();
  const auto left = cast<AffineBinaryOpExpr>(a);
  const auto right = cast<AffineBinaryOpExpr>(b);
  return left.getLHS() != right.getLHS() ? isBefore(left.getLHS(), right.getLHS())
                                         : isBefore(left.getRHS(), right.getRHS());
}

bool isLower(ArrayRef<AffineExpr> a, ArrayRef<AffineExpr> b) {
  return a.size() != b.size() ? a.size() < b.size() : std::ranges::lexicographical_compare(a, b, isBefore);
}

} // namespace

Polynomial::Polynomial(int64_t constant) { add({constant, {}}); }

Polynomial::Polynomial(AffineExpr size) {
  auto binary = dyn_cast<AffineBinaryOpExpr>(size);
  if (auto constant = dyn_cast<AffineConstantExpr>(size))
    add({constant.getValue(), {}});
  else if (size.getKind() == AffineExprKind::Add)
    *this = Polynomial(binary.getLHS()) + Polynomial(binary.getRHS());
  else if (size.getKind() == AffineExprKind::Mul)
    *this = Polynomial(binary.getLHS()) * Polynomial(binary.getRHS());
  else
    add({1, {size}});
}

void Polynomial::add(const Term &term) {
  auto *place = llvm::partition_point(terms, [&](const Term &each) { return isLower(each.factors, term.factors); });
  if (place == terms.end() || place->factors != term.factors)
    place = terms.insert(place, {0, term.factors});
  place->coefficient += term.coefficient;
  if (place->coefficient == 0)
    terms.erase(place);
}

Polynomial Polynomial::operator+(const Polynomial &other) const {
  Polynomial sum = *this;
  for (const Term &term : other.terms)
    sum.add(term);
  return sum;
}

Polynomial Polynomial::operator*(const Polynomial &other) const {
  Polynomial product;
  for (const Term &left : terms) {
    for (const Term &right : other.terms) {
      Term term{left.coefficient * right.coefficient, {}};
      std::ranges::merge(left.factors, right.factors, std::back_inserter(term.factors), isBefore);
      product.add(term);
    }
  }
  return product;
}

std::optional<int64_t> Polynomial::asConstant() const {
  if (terms.empty())
    return 0;
  return terms.back().factors.empty() ? std::optional(terms.back().coefficient) : std::nullopt;
}

std::optional<Polynomial> Polynomial::dividedBy(const Polynomial &divisor) const {
  if (divisor.terms.empty())
    return std::nullopt;
  const Term &highest = divisor.terms.back();
  Polynomial quotient;
  for (Polynomial rest = *this; !rest.terms.empty();) {
    const Term &top = rest.terms.back();
    if (top.coefficient % highest.coefficient != 0 || !std::ranges::includes(top.factors, highest.factors, isBefore))
      return std::nullopt;
    Polynomial part(top.coefficient / highest.coefficient);
    std::ranges::set_difference(top.factors, highest.factors, std::back_inserter(part.terms[0].factors), isBefore);
    quotient = quotient + part;
    rest = rest - (part * divisor);
  }
  return quotient;
}

bool Polynomial::isNonNegative(const compute::Bounds &bounds) const {
  // With each variable written as its least value plus something non-negative, no coefficient may be negative.
  Polynomial shifted;
  for (const Term &term : terms) {
    Polynomial product(term.coefficient);
    for (const AffineExpr factor : term.factors) {
      const auto interval = bounds.getInterval(factor);
      if (!interval)
        return false;
      product = product * (Polynomial(factor) + interval->low);
    }
    shifted = shifted + product;
  }
  return llvm::all_of(shifted.terms, [](const Term &term) { return term.coefficient >= 0; });
}

AffineExpr Polynomial::toExpr(MLIRContext *context) const {
  AffineExpr sum = getAffineConstantExpr(0, context);
  for (const Term &term : llvm::reverse(terms))
    sum = sum + (llvm::product_of(term.factors, getAffineConstantExpr(1, context)) * term.coefficient);
  return sum;
}

} // namespace fsdpc
