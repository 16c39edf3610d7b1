#pragma once

#include "dialects/compute/Bounds.h"

namespace fsdpc {

/// A size or stride in a normal form, in which equal ones compare equal and can be divided. Its
/// variables are the batch dimensions, and any quotients and remainders of them.
class Polynomial {
public:
  Polynomial(int64_t constant = 0);
  explicit Polynomial(mlir::AffineExpr size);

  Polynomial operator+(const Polynomial &other) const;
  Polynomial operator-(const Polynomial &other) const { return *this + (other * -1); }
  Polynomial operator*(const Polynomial &other) const;
  bool operator==(const Polynomial &other) const = default;

  std::optional<int64_t> asConstant() const;
  /// Empty unless the quotient is exact.
  std::optional<Polynomial> dividedBy(const Polynomial &divisor) const;
  /// True only if that holds at every size.
  bool isNonNegative(const compute::Bounds &bounds) const;
  mlir::AffineExpr toExpr(mlir::MLIRContext *context) const;

private:
  struct Term {
    int64_t coefficient = 1;
    /// Sorted, as the terms are, in an order that is the same in every process.
    llvm::SmallVector<mlir::AffineExpr, 2> factors;
    bool operator==(const Term &other) const = default;
  };
  void add(const Term &term);

  llvm::SmallVector<Term, 1> terms;
};

} // namespace fsdpc
