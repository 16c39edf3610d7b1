// The instructions whose result depends only on the lane's own registers.

#include "test/ptx/Code.h"

#include <cmath>

namespace fsdpc::ptx {
namespace {

using Bits = uint64_t;
using Self = const Instruction &;

int mantissaBitsOf(Type half) { return half.kind == Type::BFloat ? 7 : 10; }
int exponentBiasOf(Type half) { return half.kind == Type::BFloat ? 127 : 15; }

double widenHalf(Bits bits) {
  const int exponent = (bits >> 10) & 31;
  const int mantissa = bits & 1023;
  const double special = mantissa == 0 ? HUGE_VAL : NAN;
  const double finite = exponent == 0 ? std::ldexp(mantissa, -24) : std::ldexp(mantissa + 1024, exponent - 25);
  return std::copysign(exponent == 31 ? special : finite, (bits & 0x8000) != 0 ? -1 : 1);
}

/// Rounds to the nearest f16 or bf16, and a tie to the even one.
Bits roundToHalf(Type type, double value) {
  if (std::isnan(value))
    return 0x7FFF;
  const int mantissaBits = mantissaBitsOf(type);
  const int bias = exponentBiasOf(type);
  const Bits infinity = static_cast<Bits>((2 * bias) + 1) << mantissaBits;
  const int exponent = std::max(static_cast<int>((std::bit_cast<Bits>(value) >> 52) & 2047) - 1023, 1 - bias);
  const Bits sign = std::signbit(value) ? 0x8000 : 0;
  if (exponent > bias)
    return sign | infinity;
  const auto scale = std::bit_cast<double>(static_cast<Bits>(1023 + mantissaBits - exponent) << 52);
  // A carry out of the mantissa raises the exponent, up to infinity.
  return sign | ((static_cast<Bits>(exponent + bias - 1) << mantissaBits) + std::llrint(std::fabs(value) * scale));
}

inline double readFloat(Type type, Bits bits) {
  if (type.bits == 32)
    return std::bit_cast<float>(static_cast<uint32_t>(bits));
  if (type.bits == 64)
    return std::bit_cast<double>(bits);
  return type.kind == Type::BFloat ? std::bit_cast<float>(static_cast<uint32_t>(bits << 16)) : widenHalf(bits);
}

inline Bits writeFloat(Type type, double value) {
  if (type.bits == 32)
    return std::isnan(value) ? 0x7FFFFFFF : std::bit_cast<uint32_t>(static_cast<float>(value));
  return type.bits == 64 ? std::bit_cast<Bits>(value) : roundToHalf(type, value);
}

double flushed(Type type, double value) {
  const double smallest = type.bits == 64                               ? 0x1p-1022
                          : type.bits == 16 && type.kind == Type::Float ? 0x1p-14
                                                                        : 0x1p-126;
  return std::fabs(value) < smallest ? std::copysign(0, value) : value;
}

inline double floatOperand(Self self, Bits bits) {
  const double value = readFloat(self.source, bits);
  return self.flushes ? flushed(self.source, value) : value;
}

inline Bits floatResult(Self self, double value) {
  if (self.saturates)
    value = value > 0 ? std::min(value, 1.0) : 0;
  return writeFloat(self.type, self.flushes ? flushed(self.type, value) : value) >> self.inexactBits
                                                                                        << self.inexactBits;
}

/// Runs `Function(instruction, sources...)` in each lane.
template <typename Function, size_t... kSources>
void forEachLane(Self self, Warp &warp, LaneMask mask, std::index_sequence<kSources...> /*sources*/) {
  const Lanes *sources[] = {&warp.read(self.operands[kSources + 1])...};
  Lanes &result = warp.registers[self.operands[0]];
  forLanes(mask, [&](int lane) { result[lane] = Function()(self, (*sources[kSources])[lane]...); });
}

struct Operation {
  size_t sources = 0;
  Handler run = nullptr;
};

template <size_t kSources, typename Function> Operation onBits(Function /*function*/) {
  return {kSources, [](Self self, Warp &warp, LaneMask mask) {
            forEachLane<Function>(self, warp, mask, std::make_index_sequence<kSources>());
          }};
}

/// The function gets its operands extended to 64 bits.
template <size_t kSources, typename Function> Operation onIntegers(Function /*function*/) {
  return onBits<kSources>([](Self self, auto... bits) -> Bits { return Function()(self, self.type.extend(bits)...); });
}

/// The function computes in f64. Rounding that again is exact for all but `fma`.
template <size_t kSources, typename Function> Operation onFloats(Function /*function*/) {
  return onBits<kSources>([](Self self, auto... bits) {
    Bits result = 0;
    for (int shift = 0; shift <= (self.type.isPair ? 16 : 0); shift += 16)
      result |= floatResult(self, Function()(self, floatOperand(self, bits >> shift)...)) << shift;
    return result;
  });
}

bool isLess(Type type, Bits a, Bits b) {
  return type.kind == Type::Signed ? static_cast<int64_t>(a) < static_cast<int64_t>(b) : a < b;
}

/// `mode` is the number of low bits to drop. A wide result has 64 bits at most, so it drops none.
Bits multiply(Self self, Bits a, Bits b) {
  if (self.mode < 64)
    return (a * b) >> self.mode;
  if (self.type.kind == Type::Signed)
    return (static_cast<__int128>(static_cast<int64_t>(a)) * static_cast<int64_t>(b)) >> 64;
  return (static_cast<unsigned __int128>(a) * b) >> 64;
}

/// PTX leaves the result of a division by zero open, and does not trap.
Bits divide(Self self, Bits a, Bits b) {
  if (b == 0)
    return ~Bits{0};
  if (self.type.kind != Type::Signed)
    return a / b;
  return b == ~Bits{0} ? -a : static_cast<int64_t>(a) / static_cast<int64_t>(b);
}

Bits shiftRight(Type type, Bits value, uint32_t distance) {
  if (type.kind == Type::Signed)
    return static_cast<int64_t>(value) >> std::min(distance, 63U);
  return distance < 64 ? value >> distance : 0;
}

Bits lowBits(uint32_t count) { return count < 64 ? (Bits{1} << count) - 1 : ~Bits{0}; }

Bits extractField(Self self, Bits value, Bits position, Bits length) {
  const auto bits = static_cast<uint8_t>(std::min<Bits>(length & 255, 64));
  return bits == 0 ? 0 : Type{self.type.kind, bits}.extend(shiftRight(self.type, value, position & 255));
}

Bits insertField(Bits field, Bits base, Bits position, Bits length) {
  const Bits mask = (position & 255) < 64 ? lowBits(length & 255) << (position & 63) : 0;
  return (base & ~mask) | ((field << (position & 63)) & mask);
}

Bits permute(Bits low, Bits high, Bits selectors) {
  Bits result = 0;
  for (int byte = 0; byte < 4; ++byte, selectors >>= 4) {
    const Bits chosen = (((high << 32) | low) >> (8 * (selectors & 7))) & 255;
    result |= ((selectors & 8) != 0 ? (chosen >> 7) * 255 : chosen) << (8 * byte);
  }
  return result;
}

Bits lookUp(Bits a, Bits b, Bits c, Bits table) {
  Bits result = 0;
  for (int row = 0; row < 8; ++row)
    if ((table >> row & 1) != 0)
      result |= ((row & 4) != 0 ? a : ~a) & ((row & 2) != 0 ? b : ~b) & ((row & 1) != 0 ? c : ~c);
  return result;
}

Operation integerOperation(Spelling &spelling, Instruction &instruction) {
  const std::string_view opcode = spelling.opcode;
  if (opcode == "mul" || opcode == "mad") {
    instruction.mode = spelling.takeOneOf({"hi", "lo", "wide"}) == 0 ? instruction.type.bits : 0;
    if (opcode == "mul")
      return onIntegers<2>([](Self self, Bits a, Bits b) { return multiply(self, a, b); });
    return onBits<3>(
        [](Self self, Bits a, Bits b, Bits c) { return multiply(self, self.type.extend(a), self.type.extend(b)) + c; });
  }
  if (opcode == "shf") {
    instruction.saturates = spelling.takeOneOf({"clamp", "wrap"}) == 0;
    instruction.mode = spelling.takeOneOf({"r", "l"});
    return onIntegers<3>([](Self self, Bits low, Bits high, Bits count) {
      const Bits distance = self.saturates ? std::min<Bits>(count, 32) : count & 31;
      return ((high << 32) | low) >> (self.mode == 0 ? distance : 32 - distance);
    });
  }
  static const std::map<std::string_view, Operation> kOperations = {
      {"add", onBits<2>([](Self, Bits a, Bits b) { return a + b; })},
      {"sub", onBits<2>([](Self, Bits a, Bits b) { return a - b; })},
      {"neg", onBits<1>([](Self, Bits a) { return -a; })},
      {"and", onBits<2>([](Self, Bits a, Bits b) { return a & b; })},
      {"or", onBits<2>([](Self, Bits a, Bits b) { return a | b; })},
      {"xor", onBits<2>([](Self, Bits a, Bits b) { return a ^ b; })},
      {"not", onBits<1>([](Self, Bits a) { return ~a; })},
      {"shl", onBits<2>([](Self, Bits a, uint32_t b) { return b < 64 ? a << b : 0; })},
      {"shr", onBits<2>([](Self self, Bits a, uint32_t b) { return shiftRight(self.type, self.type.extend(a), b); })},
      {"div", onIntegers<2>([](Self self, Bits a, Bits b) { return divide(self, a, b); })},
      {"rem", onIntegers<2>([](Self self, Bits a, Bits b) { return a - (divide(self, a, b) * b); })},
      {"abs", onIntegers<1>([](Self self, Bits a) { return isLess(self.type, a, 0) ? -a : a; })},
      {"min", onIntegers<2>([](Self self, Bits a, Bits b) { return isLess(self.type, a, b) ? a : b; })},
      {"max", onIntegers<2>([](Self self, Bits a, Bits b) { return isLess(self.type, a, b) ? b : a; })},
      {"popc", onIntegers<1>([](Self, Bits a) { return std::popcount(a); })},
      {"clz", onIntegers<1>([](Self self, Bits a) { return self.type.bits - std::bit_width(a); })},
      {"bfe", onIntegers<3>([](Self self, Bits a, Bits b, Bits c) { return extractField(self, a, b, c); })},
      {"bfi", onIntegers<4>([](Self, Bits a, Bits b, Bits c, Bits d) { return insertField(a, b, c, d); })},
      {"prmt", onIntegers<3>([](Self, Bits a, Bits b, Bits c) { return permute(a, b, c); })},
      {"lop3", onIntegers<4>([](Self, Bits a, Bits b, Bits c, Bits table) { return lookUp(a, b, c, table); })},
  };
  const auto found = kOperations.find(opcode);
  return found == kOperations.end() ? Operation() : found->second;
}

/// `mode` says whether a NaN wins. Of two zeros, the negative one is the lesser.
double extremum(Self self, double a, double b, bool wantsLess) {
  if (std::isnan(a) || std::isnan(b))
    return self.mode != 0 ? NAN : std::isnan(a) ? b : a;
  return (a == b ? std::signbit(a) : a < b) == wantsLess ? a : b;
}

double multiplyAdd(Self self, double a, double b, double c) {
  return self.type.bits == 32 ? std::fmaf(a, b, c) : std::fma(a, b, c);
}

/// The PTX manual gives `tanh` a relative error of 2^-11, `rcp` 1 ulp, and the others about 2 ulp.
/// In f64 only the upper word is computed.
void approximate(std::string_view opcode, Instruction &instruction) {
  if (instruction.type.bits == 64)
    instruction.inexactBits = instruction.flushes ? 32 : 0;
  else if (instruction.type.bits == 32 && opcode == "rcp")
    instruction.rounding = FE_TOWARDZERO;
  else if (instruction.type.bits == 32)
    instruction.inexactBits = opcode == "tanh" ? 12 : 1;
}

Operation floatOperation(Spelling &spelling, Instruction &instruction) {
  if (spelling.takeOneOf({"approx", "full"}) >= 0)
    approximate(spelling.opcode, instruction);
  instruction.mode = static_cast<int>(spelling.take("NaN"));
  static const std::map<std::string_view, Operation> kOperations = {
      {"add", onFloats<2>([](Self, double a, double b) { return a + b; })},
      {"sub", onFloats<2>([](Self, double a, double b) { return a - b; })},
      {"mul", onFloats<2>([](Self, double a, double b) { return a * b; })},
      {"div", onFloats<2>([](Self, double a, double b) { return a / b; })},
      {"fma", onFloats<3>([](Self self, double a, double b, double c) { return multiplyAdd(self, a, b, c); })},
      {"min", onFloats<2>([](Self self, double a, double b) { return extremum(self, a, b, true); })},
      {"max", onFloats<2>([](Self self, double a, double b) { return extremum(self, a, b, false); })},
      {"copysign", onFloats<2>([](Self, double a, double b) { return std::copysign(b, a); })},
      {"neg", onFloats<1>([](Self, double a) { return -a; })},
      {"abs", onFloats<1>([](Self, double a) { return std::fabs(a); })},
      {"rcp", onFloats<1>([](Self, double a) { return 1 / a; })},
      {"sqrt", onFloats<1>([](Self, double a) { return std::sqrt(a); })},
      {"rsqrt", onFloats<1>([](Self, double a) { return 1 / std::sqrt(a); })},
      {"ex2", onFloats<1>([](Self, double a) { return std::exp2(a); })},
      {"lg2", onFloats<1>([](Self, double a) { return std::log2(a); })},
      {"tanh", onFloats<1>([](Self, double a) { return std::tanh(a); })},
      {"sin", onFloats<1>([](Self, double a) { return std::sin(a); })},
      {"cos", onFloats<1>([](Self, double a) { return std::cos(a); })},
  };
  const auto found = kOperations.find(spelling.opcode == "mad" ? "fma" : spelling.opcode);
  return found == kOperations.end() ? Operation() : found->second;
}

enum Outcome : uint8_t { Less = 1, Equal = 2, Greater = 4, Unordered = 8 };

bool compare(Self self, Bits a, Bits b) {
  if (!self.source.isFloat()) {
    a = self.source.extend(a);
    b = self.source.extend(b);
    return (self.mode & (a == b ? Equal : isLess(self.source, a, b) ? Less : Greater)) != 0;
  }
  const double x = floatOperand(self, a);
  const double y = floatOperand(self, b);
  return (self.mode & (x == y ? Equal : x < y ? Less : x > y ? Greater : Unordered)) != 0;
}

/// The second result is that of a pair's upper halves, or else the opposite of the first.
void compareTwice(Self self, Warp &warp, LaneMask mask) {
  forLanes(mask, [&](int lane) {
    const Bits a = warp.read(self.operands[1])[lane];
    const Bits b = warp.read(self.operands[2])[lane];
    warp.registers[self.operands[0]][lane] = compare(self, a, b);
    warp.registers[*self.secondResult][lane] =
        self.type.isPair ? compare(self, a >> 16, b >> 16) : !compare(self, a, b);
  });
}

Operation comparison(Spelling &spelling, Instruction &instruction) {
  // A name's position is the set of outcomes for which the comparison holds.
  instruction.mode = spelling.takeOneOf(
      {"", "lt", "eq", "le", "gt", "ne", "ge", "num", "nan", "ltu", "equ", "leu", "gtu", "neu", "geu"});
  if (instruction.mode < 0)
    instruction.mode = spelling.takeOneOf({"", "lo", "", "ls", "hi", "", "hs"});
  if (instruction.mode < 0)
    return {};
  return instruction.secondResult ? Operation{2, compareTwice}
                                  : onBits<2>([](Self self, Bits a, Bits b) { return compare(self, a, b); });
}

Bits floatToInteger(Self self, double value) {
  const bool isSigned = self.type.kind == Type::Signed;
  const double end = std::ldexp(1, self.type.bits - (isSigned ? 1 : 0));
  if (std::isnan(value))
    return self.type.bits == 64 || self.source.bits == 64 ? self.type.extend(Bits{1} << (self.type.bits - 1)) : 0;
  if (value >= end)
    return lowBits(self.type.bits - (isSigned ? 1 : 0));
  return isSigned ? static_cast<int64_t>(std::max(value, -end)) : static_cast<Bits>(std::max(value, 0.0));
}

/// `mode` says whether the value is rounded to an integer.
Bits convert(Self self, Bits bits) {
  if (self.source.isFloat()) {
    const double value = self.mode != 0 ? std::nearbyint(floatOperand(self, bits)) : floatOperand(self, bits);
    return self.type.isFloat() ? floatResult(self, value) : floatToInteger(self, value);
  }
  bits = self.source.extend(bits);
  if (!self.type.isFloat())
    return self.type.extend(bits);
  // A long double holds 64 bits, so this rounds once.
  const long double exact =
      self.source.kind == Type::Signed ? static_cast<long double>(static_cast<int64_t>(bits)) : bits;
  return floatResult(self, self.type.bits == 32 ? static_cast<float>(exact) : static_cast<double>(exact));
}

Operation conversion(Instruction &instruction) {
  if (instruction.saturates && !instruction.type.isFloat() && !instruction.source.isFloat())
    return {};
  if (instruction.type.isPair)
    return onBits<2>([](Self self, Bits high, Bits low) { return (convert(self, high) << 16) | convert(self, low); });
  return onBits<1>([](Self self, Bits a) { return convert(self, a); });
}

void pack(Self self, Warp &warp, LaneMask mask) {
  const int bits = self.type.bits / self.mode;
  forLanes(mask, [&](int lane) {
    Bits whole = 0;
    for (int part = 0; part < self.mode; ++part)
      whole |= (warp.read(self.operands[part + 1])[lane] & lowBits(bits)) << (part * bits);
    warp.registers[self.operands[0]][lane] = whole;
  });
}

void unpack(Self self, Warp &warp, LaneMask mask) {
  forLanes(mask, [&](int lane) {
    const Bits whole = warp.read(self.operands.back())[lane];
    for (int part = 0; part < self.mode; ++part)
      warp.registers[self.operands[part]][lane] = whole >> (part * self.type.bits / self.mode);
  });
}

void takeFloatModifiers(Spelling &spelling, Instruction &instruction) {
  constexpr int kRoundings[] = {FE_TONEAREST, FE_TOWARDZERO, FE_DOWNWARD, FE_UPWARD};
  const int toInteger = spelling.takeOneOf({"rni", "rzi", "rmi", "rpi"});
  // A result of 16 bits is only ever rounded to the nearest.
  const bool isHalf = instruction.type.isFloat() && instruction.type.bits == 16;
  const int toFloat = isHalf ? spelling.takeOneOf({"rn"}) : spelling.takeOneOf({"rn", "rz", "rm", "rp"});
  instruction.mode = static_cast<int>(toInteger >= 0);
  instruction.rounding = kRoundings[std::max({toInteger, toFloat, 0})];
  instruction.flushes = spelling.take("ftz");
  instruction.saturates = spelling.take("sat");
}

Operation operationOf(Spelling &spelling, Instruction &instruction) {
  const std::string_view opcode = spelling.opcode;
  if (opcode == "mov" && spelling.widths.size() == 2) {
    instruction.mode = std::ranges::max(spelling.widths);
    if (instruction.mode > 1)
      return {static_cast<size_t>(instruction.mode), spelling.widths[0] > 1 ? unpack : pack};
    return onBits<1>([](Self, Bits a) { return a; });
  }
  if (opcode == "selp")
    return onBits<3>([](Self, Bits a, Bits b, Bits which) { return (which & 1) != 0 ? a : b; });
  if (instruction.type.isFloat() || instruction.source.isFloat())
    takeFloatModifiers(spelling, instruction);
  if (opcode == "cvt")
    return conversion(instruction);
  if (opcode == "setp")
    return comparison(spelling, instruction);
  return (instruction.type.isFloat() ? floatOperation : integerOperation)(spelling, instruction);
}

} // namespace

double toDouble(Type type, uint64_t bits) { return readFloat(type, bits); }
uint64_t fromDouble(Type type, double value) { return writeFloat(type, value); }

Handler decodeArithmetic(Spelling &spelling, Instruction &instruction) {
  const Operation operation = operationOf(spelling, instruction);
  return operation.sources + 1 == instruction.operands.size() && instruction.operands[0] >= 0 ? operation.run : nullptr;
}

} // namespace fsdpc::ptx
