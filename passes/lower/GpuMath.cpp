// An op that is marked `afn` gets the bare instructions, as in Triton. The others are corrected to a few ulp.

#include "passes/lower/GpuMath.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/LLVMIR/LLVMDialect.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"

#include <numbers>

using namespace mlir;

namespace fsdpc {
namespace {

class ScalarMath {
public:
  explicit ScalarMath(ImplicitLocOpBuilder &builder) : b(builder) {}

  Value reciprocal(Value x) { return call("llvm.nvvm.rcp.approx.ftz.f", x); }
  Value reciprocalRoot(Value x) { return call("llvm.nvvm.rsqrt.approx.f", x); }

  /// The rounding of the product costs about as many ulp as `x` is large. Subnormal results are 0.
  Value quickExp(Value x) { return powerOfTwo(multiply(x, number(std::numbers::log2e))); }

  Value exp(Value x) {
    constexpr auto kLn2High = static_cast<float>(std::numbers::ln2);
    // Beyond these limits the result is 0 or infinite, and the remainder would be meaningless.
    x = arith::MinimumFOp::create(b, arith::MaximumFOp::create(b, x, number(-128)), number(128));
    const Value power = multiply(x, number(std::numbers::log2e));
    const Value rest = fma(power, number(kLn2High - std::numbers::ln2), fma(power, number(-kLn2High), x));
    const Value near = powerOfTwo(power);
    return multiply(near, arith::AddFOp::create(b, rest, number(1)));
  }

  /// Its error is small beside 1, but not beside a result near 0.
  Value quickTanh(Value x) {
    const Value power = powerOfTwo(multiply(math::AbsFOp::create(b, x), number(2 * std::numbers::log2e)));
    const Value size = fma(reciprocal(arith::AddFOp::create(b, power, number(1))), number(-2), number(1));
    return math::CopySignOp::create(b, size, x);
  }

  Value tanh(Value x) {
    // Taylor's series in the square of x, from its highest term. Below 0.5, the next would add less than 1 ulp.
    constexpr double kSeries[] = {21844.0 / 6081075, -1382.0 / 155925, 62.0 / 2835, -17.0 / 315, 2.0 / 15, -1.0 / 3, 1};
    const Value square = multiply(x, x);
    Value sum = number(kSeries[0]);
    for (const double coefficient : llvm::drop_begin(kSeries))
      sum = fma(sum, square, number(coefficient));
    const Value small = multiply(sum, x);
    const Value large = quickTanh(x);
    return arith::SelectOp::create(b, arith::CmpFOp::create(b, arith::CmpFPredicate::OLT, square, number(0.25)), small,
                                   large);
  }

private:
  Value number(double value) { return arith::ConstantOp::create(b, b.getF32FloatAttr(static_cast<float>(value))); }
  Value multiply(Value x, Value y) { return arith::MulFOp::create(b, x, y); }
  Value fma(Value x, Value y, Value z) { return math::FmaOp::create(b, x, y, z); }
  Value powerOfTwo(Value x) { return call("llvm.nvvm.ex2.approx.ftz", x); }
  Value call(StringRef intrinsic, Value x) {
    return LLVM::CallIntrinsicOp::create(b, x.getType(), b.getStringAttr(intrinsic), ValueRange(x)).getResult(0);
  }

  ImplicitLocOpBuilder &b;
};

Value applyToLanes(ImplicitLocOpBuilder &builder, Value (ScalarMath::*function)(Value), Value operand) {
  ScalarMath math(builder);
  auto type = dyn_cast<VectorType>(operand.getType());
  if (!type)
    return (math.*function)(operand);
  const auto results = llvm::map_to_vector(llvm::seq(type.getNumElements()), [&](int64_t lane) {
    return (math.*function)(vector::ExtractOp::create(builder, operand, lane));
  });
  return vector::FromElementsOp::create(builder, type, results).getResult();
}

} // namespace

Value emitWithGpuMath(ImplicitLocOpBuilder &builder, Operation *op) {
  auto flagged = dyn_cast<arith::ArithFastMathInterface>(op);
  if (!flagged || !getElementTypeOrSelf(op->getResult(0)).isF32())
    return nullptr;
  const arith::FastMathFlagsAttr flags = flagged.getFastMathFlagsAttr();
  const bool isQuick = flags && arith::bitEnumContainsAll(flags.getValue(), arith::FastMathFlags::afn);
  if (isa<math::ExpOp>(op))
    return applyToLanes(builder, isQuick ? &ScalarMath::quickExp : &ScalarMath::exp, op->getOperand(0));
  if (isa<math::TanhOp>(op))
    return applyToLanes(builder, isQuick ? &ScalarMath::quickTanh : &ScalarMath::tanh, op->getOperand(0));
  // The formulas mark only divisions of 1.
  if (!isQuick || !isa<arith::DivFOp>(op))
    return nullptr;
  if (auto root = op->getOperand(1).getDefiningOp<math::SqrtOp>())
    return applyToLanes(builder, &ScalarMath::reciprocalRoot, root.getOperand());
  return applyToLanes(builder, &ScalarMath::reciprocal, op->getOperand(1));
}

} // namespace fsdpc
