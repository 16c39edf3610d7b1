#include "passes/lower/CpuNarrowFloats.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/IR/BuiltinTypes.h"

#include <bit>

using namespace mlir;

namespace fsdpc {
namespace {

/// An f16 has this many fewer bits of mantissa than an f32, and its exponent's bias is this much lower.
constexpr int32_t kDroppedBits = 13;
constexpr int32_t kBiasDifference = (127 - 15) << 23;
constexpr int32_t kHalfInfinity = 0x7C00;
constexpr int32_t kSmallestNormalHalf = 0x400;

/// Emits ops on words of 32 bits, as many at a time as `like` has elements.
class WordOps {
public:
  WordOps(ImplicitLocOpBuilder &builder, Value like) : b(builder), vector(dyn_cast<VectorType>(like.getType())) {}

  Value widenBf16(Value half) { return asReal(apply<arith::ShLIOp>(extend(half), 16)); }

  Value narrowToBf16(Value real) {
    // The carry would turn some NaNs into other things.
    return truncate(select(isNan(real), word(0x7FC0), dropRounding(asWord(real), 16)));
  }

  Value widenF16(Value half) {
    const Value bits = extend(half);
    const Value size = apply<arith::AndIOp>(bits, 0x7FFF);
    const Value shifted = apply<arith::ShLIOp>(size, kDroppedBits);
    const Value normal = select(isBelow(size, kHalfInfinity), apply<arith::AddIOp>(shifted, kBiasDifference),
                                apply<arith::OrIOp>(shifted, 0x7F800000));
    const Value subnormal = arith::MulFOp::create(b, arith::SIToFPOp::create(b, typeOf(b.getF32Type()), size),
                                                  constant(b.getF32FloatAttr(0x1p-24F)));
    const Value sign = apply<arith::ShLIOp>(apply<arith::AndIOp>(bits, 0x8000), 16);
    return asReal(arith::OrIOp::create(b, sign, select(isBelow(size, kSmallestNormalHalf), asWord(subnormal), normal)));
  }

  Value narrowToF16(Value real) {
    const Value size = apply<arith::AndIOp>(asWord(real), INT32_MAX);
    const Value normal =
        apply<arith::MinSIOp>(dropRounding(apply<arith::SubIOp>(size, kBiasDifference), kDroppedBits), kHalfInfinity);
    // The last place of 0.5 is that of a subnormal f16, so this sum rounds as the conversion must.
    const Value sum = arith::AddFOp::create(b, asReal(size), constant(b.getF32FloatAttr(0.5F)));
    const Value subnormal = apply<arith::SubIOp>(asWord(sum), std::bit_cast<int32_t>(0.5F));
    const Value isSmall = isBelow(size, (kSmallestNormalHalf << kDroppedBits) + kBiasDifference);
    const Value sign = apply<arith::AndIOp>(apply<arith::ShRUIOp>(asWord(real), 16), 0x8000);
    return truncate(
        arith::OrIOp::create(b, sign, select(isNan(real), word(0x7E00), select(isSmall, subnormal, normal))));
  }

private:
  Type typeOf(Type element) { return vector ? vector.clone(element) : element; }
  Value constant(TypedAttr value) {
    return arith::ConstantOp::create(
        b, vector ? TypedAttr(DenseElementsAttr::get(vector.clone(value.getType()), Attribute(value))) : value);
  }
  Value word(int32_t value) { return constant(b.getI32IntegerAttr(value)); }
  template <typename OpT> Value apply(Value a, int32_t number) { return OpT::create(b, a, word(number)); }
  Value select(Value condition, Value yes, Value no) { return arith::SelectOp::create(b, condition, yes, no); }
  Value isBelow(Value a, int32_t limit) { return arith::CmpIOp::create(b, arith::CmpIPredicate::slt, a, word(limit)); }
  Value isNan(Value real) { return arith::CmpFOp::create(b, arith::CmpFPredicate::UNO, real, real); }
  Value asReal(Value bits) { return arith::BitcastOp::create(b, typeOf(b.getF32Type()), bits); }
  Value asWord(Value real) { return arith::BitcastOp::create(b, typeOf(b.getI32Type()), real); }
  Value extend(Value half) { return arith::ExtUIOp::create(b, typeOf(b.getI32Type()), half); }
  Value truncate(Value bits) { return arith::TruncIOp::create(b, typeOf(b.getI16Type()), bits); }

  /// Shifts right by `count`, to the nearest result and from a tie to the even one.
  Value dropRounding(Value bits, int32_t count) {
    const Value isOdd = apply<arith::AndIOp>(apply<arith::ShRUIOp>(bits, count), 1);
    const Value carried = arith::AddIOp::create(b, bits, apply<arith::AddIOp>(isOdd, (1 << (count - 1)) - 1));
    return apply<arith::ShRUIOp>(carried, count);
  }

  ImplicitLocOpBuilder &b;
  /// Null for scalars.
  VectorType vector;
};

} // namespace

Value emitWidening(ImplicitLocOpBuilder &builder, Value bits, Type dtype) {
  WordOps ops(builder, bits);
  return dtype.isBF16() ? ops.widenBf16(bits) : ops.widenF16(bits);
}

Value emitNarrowing(ImplicitLocOpBuilder &builder, Value real, Type dtype) {
  WordOps ops(builder, real);
  return dtype.isBF16() ? ops.narrowToBf16(real) : ops.narrowToF16(real);
}

} // namespace fsdpc
