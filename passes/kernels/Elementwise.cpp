#include "passes/kernels/Elementwise.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "passes/analysis/Calls.h"

#include <numbers>

using namespace mlir;

namespace fsdpc {
namespace {

using arith::CmpFPredicate;

bool isReal(Type dtype) { return isa<FloatType>(dtype); }
Type widened(Type dtype) { return dtype.isBF16() ? Float32Type::get(dtype.getContext()) : dtype; }

/// A floating-point element, so that formulas read as such.
struct Real {
  ImplicitLocOpBuilder &builder;
  Value value;

  Real like(double number) const { return {builder, emitConstant(builder, number, value.getType())}; }
  Real like(const Real &other) const { return {builder, other.value}; }
  template <typename OpT, typename... More> Real apply(const More &...more) const {
    return {builder, OpT::create(builder, value, like(more).value...)};
  }
  template <typename Other> Real operator+(const Other &other) const { return apply<arith::AddFOp>(other); }
  template <typename Other> Real operator-(const Other &other) const { return apply<arith::SubFOp>(other); }
  template <typename Other> Real operator*(const Other &other) const { return apply<arith::MulFOp>(other); }
  template <typename Other> Real operator/(const Other &other) const { return apply<arith::DivFOp>(other); }
  Real operator-() const { return apply<arith::NegFOp>(); }
  Real inverse() const { return like(1) / *this; }
  Real exp() const { return apply<math::ExpOp>(); }
  Real sqrt() const { return apply<math::SqrtOp>(); }
  /// Lets a GPU compute this result with a bare approximation, where the formula hides that error.
  Real approximately() const {
    value.getDefiningOp()->setAttr("fastmath", builder.getAttr<arith::FastMathFlagsAttr>(arith::FastMathFlags::afn));
    return *this;
  }
  Real sigmoid() const { return ((-*this).exp().approximately() + 1).inverse().approximately(); }
  template <typename Other> Value is(CmpFPredicate predicate, const Other &other) const {
    return arith::CmpFOp::create(builder, predicate, value, like(other).value);
  }
  template <typename Other> Real orIf(Value condition, const Other &other) const {
    return {builder, arith::SelectOp::create(builder, condition, like(other).value, value)};
  }
};

/// A call's arguments, as elements.
struct Arguments {
  ImplicitLocOpBuilder &builder;
  compute::CallOp call;
  ValueRange inputs;
  /// That to which ATen promotes them.
  Type dtype;

  bool has(size_t number) const { return argumentOf(call, number) != nullptr; }
  Value raw(size_t number) const {
    const auto before = compute::CallOp(call).getArguments().getValue().take_front(number);
    return inputs[llvm::count_if(before, llvm::IsaPred<compute::OperandAttr>)];
  }
  Real operator[](size_t number) const {
    const Value tensor = tensorOf(call, number);
    if (!tensor)
      return {builder, emitConstant(builder, realOf(argumentOf(call, number)).value_or(1), widened(dtype))};
    const bool isNumber = compute::typeOf(tensor).getSizes().empty();
    return {builder, emitConversion(builder, isNumber ? raw(number) : emitConversion(builder, raw(number), dtype),
                                    widened(dtype))};
  }
  Real rounded(const Real &real) const {
    return {builder, emitConversion(builder, emitConversion(builder, real.value, dtype), widened(dtype))};
  }
  Real scaledBy(size_t factor, size_t number) const {
    return has(factor) ? (*this)[number] * (*this)[factor] : (*this)[number];
  }
  bool saysTanh(size_t number) const { return argumentOf(call, number) == builder.getStringAttr("tanh"); }
};

constexpr std::array kExponents = {1.0, 2.0, 3.0, -1.0, -2.0, 0.5, -0.5};

Real power(const Arguments &a) {
  const double exponent = *realOf(argumentOf(a.call, 1));
  const double size = std::abs(exponent);
  const Real x = a[0];
  // ATen rounds the square too.
  const Real positive = size == 0.5 ? x.sqrt() : size == 1 ? x : size == 2 ? a.rounded(x * x) : a.rounded(x * x) * x;
  return exponent < 0 ? positive.inverse() : positive;
}

constexpr double kGeluScale = std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
constexpr double kGeluCube = 0.044715;

/// Twice the share of `x` that GELU lets through, less 1.
Real geluGate(const Real &x, bool isTanh) {
  return isTanh ? ((x + (x * x * x * kGeluCube)) * kGeluScale).apply<math::TanhOp>().approximately()
                : (x * (1 / std::numbers::sqrt2)).apply<math::ErfOp>();
}

Real geluBackward(const Arguments &a) {
  const Real x = a[1];
  const Real gate = geluGate(x, a.saysTanh(2));
  const Real slope =
      a.saysTanh(2) ? (-(gate * gate) + 1) * ((x * x * (3 * kGeluCube)) + 1) : (x * x * -0.5).exp().approximately();
  return a[0] * (((gate + 1) * 0.5) + (x * slope * (kGeluScale / 2)));
}

// Neither MLIR's polynomials nor a GPU's instructions know subnormal numbers, so these two move them into the normal
// range and back.
Real exponential(const Arguments &a) {
  constexpr double kShift = 32;
  const Value isLow = a[0].is(CmpFPredicate::OLT, -80);
  return a[0].orIf(isLow, a[0] + kShift).exp() * a[0].like(1).orIf(isLow, std::exp(-kShift));
}

Real logarithm(const Arguments &a) {
  constexpr double kFactor = 1 << 24;
  const Value isTiny = a[0].is(CmpFPredicate::OLT, std::numeric_limits<float>::min());
  return a[0].orIf(isTiny, a[0] * kFactor).apply<math::LogOp>() - a[0].like(0).orIf(isTiny, std::log(kFactor));
}

Real siluBackward(const Arguments &a) {
  const Real gate = a[1].sigmoid();
  return a[0] * gate * ((a[1] * (-gate + 1)) + 1);
}

Real clamp(const Arguments &a) {
  const Real raised = a.has(1) ? a[0].apply<arith::MaximumFOp>(a[1]) : a[0];
  return a.has(2) ? raised.apply<arith::MinimumFOp>(a[2]) : raised;
}

/// For an operator with a real result.
struct Formula {
  Real (*emit)(const Arguments &);
  /// The polynomials for transcendental functions have the precision of f32.
  bool isTranscendental = false;
};

const llvm::StringMap<Formula> &formulas() {
  using A = const Arguments &;
  const Formula add = {[](A a) { return a[0] + a.scaledBy(2, 1); }};
  const Formula subtract = {[](A a) { return a[0] - a.scaledBy(2, 1); }};
  const Formula multiply = {[](A a) { return a[0] * a[1]; }};
  const Formula divide = {[](A a) { return a[0] / a[1]; }};
  static const llvm::StringMap<Formula> table = {
      {"aten.add.Tensor", add},
      {"aten.add.Scalar", add},
      {"aten.sub.Tensor", subtract},
      {"aten.sub.Scalar", subtract},
      {"aten.mul.Tensor", multiply},
      {"aten.mul.Scalar", multiply},
      {"aten.div.Tensor", divide},
      {"aten.div.Scalar", divide},
      {"aten.rsub.Scalar", {[](A a) { return a[1] - a.scaledBy(2, 0); }}},
      {"aten.neg", {[](A a) { return -a[0]; }}},
      {"aten.abs", {[](A a) { return a[0].apply<math::AbsFOp>(); }}},
      {"aten.reciprocal", {[](A a) { return a[0].inverse(); }}},
      {"aten.sqrt", {[](A a) { return a[0].sqrt(); }}},
      {"aten.rsqrt", {[](A a) { return a[0].sqrt().inverse().approximately(); }}},
      {"aten.pow.Tensor_Scalar", {power}},
      {"aten.maximum", {[](A a) { return a[0].apply<arith::MaximumFOp>(a[1]); }}},
      {"aten.minimum", {[](A a) { return a[0].apply<arith::MinimumFOp>(a[1]); }}},
      {"aten.clamp", {clamp}},
      {"aten.clamp_min", {clamp}},
      {"aten.relu", {[](A a) { return a[0].orIf(a[0].is(CmpFPredicate::OLT, 0), 0); }}},
      {"aten.threshold_backward", {[](A a) { return a[0].orIf(a[1].is(CmpFPredicate::OLE, a[2]), 0); }}},
      {"aten.where.self", {[](A a) { return a[2].orIf(a[0].is(CmpFPredicate::UNE, 0), a[1]); }}},
      {"aten.masked_fill.Scalar", {[](A a) { return a[0].orIf(a[1].is(CmpFPredicate::UNE, 0), a[2]); }}},
      {"aten.native_dropout_backward", {[](A a) { return a[0] * (a[1] * a[2]); }}},
      {"aten.tanh_backward", {[](A a) { return a[0] * (-(a[1] * a[1]) + 1); }}},
      {"aten.sigmoid_backward", {[](A a) { return a[0] * (-a[1] + 1) * a[1]; }}},
      {"aten.exp", {exponential, true}},
      {"aten.log", {logarithm, true}},
      {"aten.tanh", {[](A a) { return a[0].apply<math::TanhOp>(); }, true}},
      {"aten.erf", {[](A a) { return a[0].apply<math::ErfOp>(); }, true}},
      {"aten.sigmoid", {[](A a) { return a[0].sigmoid(); }, true}},
      {"aten.silu", {[](A a) { return a[0] * a[0].sigmoid(); }, true}},
      {"aten.silu_backward", {siluBackward, true}},
      {"aten.gelu", {[](A a) { return a[0] * 0.5 * (geluGate(a[0], a.saysTanh(1)) + 1); }, true}},
      {"aten.gelu_backward", {geluBackward, true}},
  };
  return table;
}

std::optional<CmpFPredicate> findComparison(StringRef callee) {
  const std::pair<StringRef, CmpFPredicate> names[] = {{"eq", CmpFPredicate::OEQ}, {"ne", CmpFPredicate::UNE},
                                                       {"lt", CmpFPredicate::OLT}, {"le", CmpFPredicate::OLE},
                                                       {"gt", CmpFPredicate::OGT}, {"ge", CmpFPredicate::OGE}};
  if (callee.consume_front("aten.") && (callee.consume_back(".Tensor") || callee.consume_back(".Scalar")))
    for (const auto &[name, predicate] : names)
      if (name == callee)
        return predicate;
  return std::nullopt;
}

std::optional<double> findFill(compute::CallOp call) {
  const StringRef callee = call.getCallee();
  if (callee == "aten.scalar_tensor")
    return realOf(argumentOf(call, 0));
  if (callee == "aten.zeros_like" || callee == "aten.zeros" || callee == "aten.ones_like")
    return callee.contains("ones") ? 1 : 0;
  return std::nullopt;
}

bool isCopy(compute::CallOp call) { return call.getCallee() == "aten._to_copy" || call.getCallee() == "aten.clone"; }

} // namespace

bool isKernelDtype(Type dtype) {
  return dtype.isF32() || dtype.isBF16() || dtype.isF64() || dtype.isSignlessInteger(1) ||
         dtype.isSignlessInteger(32) || dtype.isSignlessInteger(64);
}

bool isFill(compute::CallOp call) { return findFill(call).has_value(); }

bool isElementwise(compute::CallOp call) {
  if (call.getNumResults() != 1 || !isKernelDtype(dtypeOf(call.getResult(0))))
    return false;
  const Type result = dtypeOf(call.getResult(0));
  if (isFill(call))
    return isReal(result);
  const auto isSimple = llvm::IsaPred<compute::OperandAttr, IntegerAttr, FloatAttr, UnitAttr, StringAttr, TypeAttr>;
  if (!tensorOf(call, 0) || !llvm::all_of(call.getArguments(), isSimple) ||
      !llvm::all_of(call.getInputs(), [](Value input) { return isKernelDtype(dtypeOf(input)); }))
    return false;
  const Type first = dtypeOf(tensorOf(call, 0));
  if (isCopy(call))
    return isReal(result) || result == first;
  if (findComparison(call.getCallee()))
    return isReal(first) && result.isInteger(1) && dtypeOf(call.getInputs().back()) == first;
  const auto found = formulas().find(call.getCallee());
  return found != formulas().end() && isReal(result) && !(found->second.isTranscendental && result.isF64()) &&
         (found->second.emit != power || llvm::is_contained(kExponents, realOf(argumentOf(call, 1))));
}

Value emitConstant(ImplicitLocOpBuilder &builder, double value, Type dtype) {
  if (!isReal(dtype))
    return arith::ConstantOp::create(builder, builder.getIntegerAttr(dtype, static_cast<int64_t>(value)));
  return emitConversion(builder, arith::ConstantOp::create(builder, builder.getFloatAttr(widened(dtype), value)),
                        dtype);
}

Value emitConversion(ImplicitLocOpBuilder &builder, Value element, Type dtype) {
  const Type from = element.getType();
  const Type f32 = builder.getF32Type();
  if (from == dtype)
    return element;
  if ((from.isBF16() || dtype.isBF16()) && from != f32 && dtype != f32)
    return emitConversion(builder, emitConversion(builder, element, f32), dtype);
  if (!isReal(from))
    return from.isInteger(1) ? Value(arith::UIToFPOp::create(builder, dtype, element))
                             : arith::SIToFPOp::create(builder, dtype, element);
  if (from.getIntOrFloatBitWidth() < dtype.getIntOrFloatBitWidth())
    return arith::ExtFOp::create(builder, dtype, element);
  return arith::TruncFOp::create(builder, dtype, element);
}

Value emitElementwise(ImplicitLocOpBuilder &builder, compute::CallOp call, ValueRange inputs) {
  const Type result = dtypeOf(call.getResult(0));
  if (const std::optional<double> fill = findFill(call))
    return emitConstant(builder, *fill, result);
  if (isCopy(call))
    return emitConversion(builder, inputs[0], result);
  if (const std::optional<CmpFPredicate> predicate = findComparison(call.getCallee())) {
    const Arguments a{builder, call, inputs, inputs[0].getType()};
    return a[0].is(*predicate, a.rounded(a[1]));
  }
  return emitConversion(builder, formulas().at(call.getCallee()).emit({builder, call, inputs, result}).value, result);
}

} // namespace fsdpc
