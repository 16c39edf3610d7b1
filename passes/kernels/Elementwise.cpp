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
bool isNarrowReal(Type dtype) { return dtype.isBF16() || dtype.isF16(); }
Type widened(Type dtype) { return isNarrowReal(dtype) ? Float32Type::get(dtype.getContext()) : dtype; }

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
  Value truth(size_t number) const { return emitConversion(builder, raw(number), builder.getI1Type()); }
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

/// Where a number is the bound, ATen keeps the sign of a zero that equals it.
template <typename Extreme> Real bounded(const Real &x, const Arguments &a, size_t bound, CmpFPredicate exceeds) {
  if (!a.has(bound))
    return x;
  if (std::isnan(realOf(argumentOf(a.call, bound)).value_or(NAN)))
    return x.apply<Extreme>(a[bound]);
  return x.orIf(x.is(exceeds, a[bound]), a[bound]);
}

Real clampMin(const Arguments &a) { return bounded<arith::MaximumFOp>(a[0], a, 1, CmpFPredicate::OLT); }
Real clampMax(const Arguments &a) { return bounded<arith::MinimumFOp>(a[0], a, 1, CmpFPredicate::OGT); }

Real clamp(const Arguments &a) { return bounded<arith::MinimumFOp>(clampMin(a), a, 2, CmpFPredicate::OGT); }

/// That of NaN and of -0 is 0.
Real sign(const Arguments &a) {
  return a[0].like(0).orIf(a[0].is(CmpFPredicate::OGT, 0), 1).orIf(a[0].is(CmpFPredicate::OLT, 0), -1);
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
      {"aten.clamp.Tensor", {clamp}},
      {"aten.clamp_min", {clampMin}},
      {"aten.clamp_min.Tensor", {clampMin}},
      {"aten.clamp_max", {clampMax}},
      {"aten.clamp_max.Tensor", {clampMax}},
      {"aten.sign", {sign}},
      {"aten.sgn", {sign}},
      {"aten.copysign.Tensor", {[](A a) { return a[0].apply<math::CopySignOp>(a[1]); }}},
      {"aten.round", {[](A a) { return a[0].apply<math::RoundEvenOp>(); }}},
      {"aten.floor", {[](A a) { return a[0].apply<math::FloorOp>(); }}},
      {"aten.ceil", {[](A a) { return a[0].apply<math::CeilOp>(); }}},
      {"aten.trunc", {[](A a) { return a[0].apply<math::TruncOp>(); }}},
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

/// For an operator with a truth value as its result, other than a comparison.
struct Condition {
  Value (*emit)(const Arguments &);
  /// Of each input.
  bool (*accepts)(Type dtype);
};

template <typename OpT> Value combineTruths(const Arguments &a) {
  return OpT::create(a.builder, a.truth(0), a.truth(1));
}

Value negateTruth(const Arguments &a) {
  return arith::XOrIOp::create(a.builder, a.truth(0), emitConstant(a.builder, 1, a.builder.getI1Type()));
}

const llvm::StringMap<Condition> &conditions() {
  using A = const Arguments &;
  const auto isTruth = [](Type dtype) { return dtype.isInteger(1); };
  static const llvm::StringMap<Condition> table = {
      {"aten.logical_and", {combineTruths<arith::AndIOp>, isKernelDtype}},
      {"aten.logical_or", {combineTruths<arith::OrIOp>, isKernelDtype}},
      {"aten.logical_xor", {combineTruths<arith::XOrIOp>, isKernelDtype}},
      {"aten.logical_not", {negateTruth, isKernelDtype}},
      {"aten.bitwise_and.Tensor", {combineTruths<arith::AndIOp>, isTruth}},
      {"aten.bitwise_or.Tensor", {combineTruths<arith::OrIOp>, isTruth}},
      {"aten.bitwise_xor.Tensor", {combineTruths<arith::XOrIOp>, isTruth}},
      {"aten.bitwise_not", {negateTruth, isTruth}},
      {"aten.isnan", {[](A a) { return a[0].is(CmpFPredicate::UNO, a[0]); }, isReal}},
      {"aten.isinf", {[](A a) { return a[0].apply<math::AbsFOp>().is(CmpFPredicate::OEQ, HUGE_VAL); }, isReal}},
  };
  return table;
}

std::optional<double> findFill(compute::CallOp call) {
  // The argument that holds the value.
  static const llvm::StringMap<size_t> given = {
      {"aten.scalar_tensor", 0}, {"aten.full", 1}, {"aten.full_like", 1}, {"aten.new_full", 2}};
  const StringRef callee = call.getCallee();
  if (const auto found = given.find(callee); found != given.end())
    return realOf(argumentOf(call, found->second));
  if (llvm::is_contained({"aten.zeros", "aten.zeros_like", "aten.new_zeros"}, callee))
    return 0;
  if (llvm::is_contained({"aten.ones", "aten.ones_like", "aten.new_ones"}, callee))
    return 1;
  return std::nullopt;
}

/// Whether it chooses between two tensors that have its result's dtype, which may then be any.
bool isSelection(compute::CallOp call) {
  const auto hasResultsDtype = [&](Value input) { return dtypeOf(input) == dtypeOf(call.getResult(0)); };
  return call.getCallee() == "aten.where.self" && call.getInputs().size() == 3 &&
         llvm::all_of(call.getInputs().drop_front(), hasResultsDtype);
}

/// ATen truncates, and keeps the low byte. That is 0 for NaN, and for what its intermediate integer cannot hold.
Value emitLowByte(ImplicitLocOpBuilder &builder, Value element, bool isUnsigned) {
  const Real x{builder, emitConversion(builder, element, widened(element.getType()))};
  const int bits = isUnsigned && element.getType().isF64() ? 64 : 32;
  const Value fits = x.apply<math::AbsFOp>().is(CmpFPredicate::OLT, std::ldexp(1, bits - 1));
  const Value whole = arith::FPToSIOp::create(builder, builder.getIntegerType(bits), x.like(0).orIf(fits, x).value);
  return arith::TruncIOp::create(builder, builder.getI8Type(), whole);
}

bool isCopy(compute::CallOp call) { return call.getCallee() == "aten._to_copy" || call.getCallee() == "aten.clone"; }

} // namespace

bool isKernelDtype(Type dtype) {
  return dtype.isF32() || dtype.isF64() || isNarrowReal(dtype) || dtype.isSignlessInteger(1) || dtype.isInteger(8) ||
         dtype.isSignlessInteger(32) || dtype.isSignlessInteger(64);
}

Type kernelTypeOf(Type dtype) { return dtype.isInteger(8) ? IntegerType::get(dtype.getContext(), 8) : dtype; }

bool isFill(compute::CallOp call) { return findFill(call).has_value(); }

bool isElementwise(compute::CallOp call) {
  if (call.getNumResults() != 1 || !isKernelDtype(dtypeOf(call.getResult(0))))
    return false;
  const Type result = dtypeOf(call.getResult(0));
  if (const std::optional<double> fill = findFill(call))
    return isReal(result) || (result.isInteger(1) && (*fill == 0 || *fill == 1)) ||
           (result.isInteger(8) && std::abs(*fill) < 256);
  const auto isSimple = llvm::IsaPred<compute::OperandAttr, IntegerAttr, FloatAttr, UnitAttr, StringAttr, TypeAttr>;
  if (!tensorOf(call, 0) || !llvm::all_of(call.getArguments(), isSimple) ||
      !llvm::all_of(call.getInputs(), [](Value input) { return isKernelDtype(dtypeOf(input)); }))
    return false;
  const Type first = dtypeOf(tensorOf(call, 0));
  if (isCopy(call))
    return isReal(result) || result == first || (isReal(first) && (result.isInteger(1) || result.isInteger(8)));
  if (isSelection(call))
    return true;
  if (const auto found = conditions().find(call.getCallee()); found != conditions().end())
    return result.isInteger(1) && call.getInputs().size() == call.getArguments().size() &&
           llvm::all_of(call.getInputs(), [&](Value input) { return found->second.accepts(dtypeOf(input)); });
  if (findComparison(call.getCallee()))
    return isReal(first) && result.isInteger(1) && dtypeOf(call.getInputs().back()) == first;
  const auto found = formulas().find(call.getCallee());
  return found != formulas().end() && isReal(result) && !result.isF16() &&
         !(found->second.isTranscendental && result.isF64()) &&
         (found->second.emit != power || llvm::is_contained(kExponents, realOf(argumentOf(call, 1))));
}

Value emitConstant(ImplicitLocOpBuilder &builder, double value, Type dtype) {
  if (!isReal(dtype))
    return arith::ConstantOp::create(builder, builder.getIntegerAttr(kernelTypeOf(dtype), static_cast<int64_t>(value)));
  return emitConversion(builder, arith::ConstantOp::create(builder, builder.getFloatAttr(widened(dtype), value)),
                        dtype);
}

Value emitConversion(ImplicitLocOpBuilder &builder, Value element, Type dtype) {
  const Type from = element.getType();
  const Type f32 = builder.getF32Type();
  if (from == dtype)
    return element;
  if ((isNarrowReal(from) || isNarrowReal(dtype)) && from != f32 && dtype != f32)
    return emitConversion(builder, emitConversion(builder, element, f32), dtype);
  if (dtype.isInteger(1))
    return isReal(from)
               ? Real{builder, element}.is(CmpFPredicate::UNE, 0)
               : arith::CmpIOp::create(builder, arith::CmpIPredicate::ne, element, emitConstant(builder, 0, from));
  if (dtype.isInteger(8))
    return emitLowByte(builder, element, dtype.isUnsignedInteger());
  if (!isReal(from))
    return from.isInteger(1) ? Value(arith::UIToFPOp::create(builder, dtype, element))
                             : arith::SIToFPOp::create(builder, dtype, element);
  if (from.getIntOrFloatBitWidth() < dtype.getIntOrFloatBitWidth())
    return arith::ExtFOp::create(builder, dtype, element);
  return arith::TruncFOp::create(builder, dtype, element);
}

Value emitElementwise(ImplicitLocOpBuilder &builder, compute::CallOp call, ValueRange elements) {
  const Type result = dtypeOf(call.getResult(0));
  if (const std::optional<double> fill = findFill(call))
    return emitConstant(builder, *fill, result);
  if (isCopy(call) && dtypeOf(call.getInputs()[0]) == result)
    return elements[0];
  if (isSelection(call))
    return arith::SelectOp::create(builder, emitConversion(builder, elements[0], builder.getI1Type()), elements[1],
                                   elements[2]);
  SmallVector<Value> inputs = elements;
  for (auto [element, tensor] : llvm::zip_equal(inputs, call.getInputs()))
    if (dtypeOf(tensor).isUnsignedInteger())
      element = arith::ExtUIOp::create(builder, builder.getI32Type(), element);
  if (isCopy(call))
    return emitConversion(builder, inputs[0], result);
  if (const auto found = conditions().find(call.getCallee()); found != conditions().end())
    return found->second.emit({builder, call, inputs, inputs[0].getType()});
  if (const std::optional<CmpFPredicate> predicate = findComparison(call.getCallee())) {
    const Arguments a{builder, call, inputs, inputs[0].getType()};
    return a[0].is(*predicate, a.rounded(a[1]));
  }
  return emitConversion(builder, formulas().at(call.getCallee()).emit({builder, call, inputs, result}).value, result);
}

} // namespace fsdpc
