#pragma once

// A decoded kernel, and the state that it runs on.

#include "runtime/support/Error.h"
#include "test/ptx/Ptx.h"

#include <array>
#include <bit>
#include <cfenv>
#include <map>
#include <optional>
#include <utility>

namespace fsdpc::ptx {

inline constexpr int kWarpLanes = 32;
/// One register of each thread of a warp. A reader ignores the bits above those of its type.
using Lanes = std::array<uint64_t, kWarpLanes>;
using LaneMask = uint32_t;

template <typename Body> void forLanes(LaneMask mask, Body body) {
  for (; mask != 0; mask &= mask - 1)
    body(std::countr_zero(mask));
}

struct Type {
  enum Kind : uint8_t { Unsigned, Signed, Float, BFloat };

  bool isFloat() const { return kind >= Float; }
  /// Extends an integer of this type to 64 bits.
  uint64_t extend(uint64_t value) const {
    const int spare = 64 - bits;
    return kind == Signed ? static_cast<int64_t>(value << spare) >> spare : value << spare >> spare;
  }

  Kind kind = Unsigned;
  uint8_t bits = 64;
  /// Two 16-bit floats share a register.
  bool isPair = false;
};

std::optional<Type> typeNamed(std::string_view name);

enum class Space : uint8_t { Generic, Global, Shared, Local, Parameter };

/// The generic address of a space's first byte. No host pointer has these upper bits.
constexpr uint64_t windowOf(Space space) { return space <= Space::Global ? 0 : static_cast<uint64_t>(space) << 60; }

/// The first registers of every kernel.
inline constexpr std::array<std::string_view, 14> kSpecialRegisters = {
    "%tid.x",   "%tid.y",   "%tid.z",    "%ntid.x",   "%ntid.y",   "%ntid.z", "%ctaid.x",
    "%ctaid.y", "%ctaid.z", "%nctaid.x", "%nctaid.y", "%nctaid.z", "%laneid", "%warpid"};

struct Warp;
struct Instruction;
using Handler = void (*)(const Instruction &, Warp &, LaneMask);

enum class Flow : uint8_t {
  Next,
  Branch,
  Exit,
  /// The lanes that the last operand names wait for each other, and then run the instruction together.
  WarpSync,
  Barrier,
};

struct Instruction {
  Handler run = nullptr;
  Flow flow = Flow::Next;
  Type type;
  /// The type that `cvt` and `set` read.
  Type source;
  Space space = Space::Generic;
  int rounding = FE_TONEAREST;
  bool flushes = false;
  bool saturates = false;
  /// The low bits that an approximation gets wrong.
  int inexactBits = 0;
  /// A comparison's outcomes, a vector's length, or another choice that only the handler understands.
  int mode = 0;
  /// The registers in the order of the text, with vectors spread out. A negative number is `~index` of a constant.
  std::vector<int> operands;
  /// The predicate after `|`, as in `shfl` and `setp`.
  std::optional<int> secondResult;
  std::optional<int> guard;
  bool guardIsNegated = false;
  /// What an address adds to its register, or the index of a branch's target.
  int64_t offset = 0;
  std::string text;
};

/// The dotted parts of an instruction's name, and the number of registers in each of its operands.
class Spelling {
public:
  Spelling(std::string_view name, std::vector<int> widths);

  /// Removes the modifier, and returns whether it was there.
  bool take(std::string_view modifier);
  /// Removes the first of these that is there, and returns its position in the list, or -1.
  int takeOneOf(std::initializer_list<std::string_view> modifiers);
  std::optional<Type> takeType();

  std::string_view opcode;
  std::vector<std::string_view> modifiers;
  std::vector<int> widths;
};

/// Fills in the instruction, whose operands are there already. Returns false if any part of it is unknown.
bool decode(Spelling spelling, Instruction &instruction);
/// These two return null for an opcode that is not theirs.
Handler decodeArithmetic(Spelling &spelling, Instruction &instruction);
Handler decodeMemory(Spelling &spelling, Instruction &instruction);

double toDouble(Type type, uint64_t bits);
uint64_t fromDouble(Type type, double value);

/// A module's `.global` and `.const` variables, by their addresses.
using Variables = std::map<uint64_t, std::vector<std::byte>>;

struct Code {
  std::vector<Instruction> instructions;
  std::vector<Lanes> constants;
  int registers = kSpecialRegisters.size();
  /// Dynamic shared memory starts after these.
  size_t sharedBytes = 0;
  size_t localBytes = 0;
  std::shared_ptr<Variables> variables;
};

struct Block {
  const Code &code;
  const Launch &launch;
  std::vector<std::byte> parameters = {};
  std::vector<std::byte> shared = {};
  std::vector<std::byte> local = {};
};

struct Warp {
  const Lanes &read(int operand) const { return operand >= 0 ? registers[operand] : block->code.constants[~operand]; }

  Block *block;
  Lanes *registers;
  int firstThread;
  /// The lanes that have not exited, and those of them that wait for others.
  LaneMask live = 0;
  LaneMask waiting = 0;
  std::array<int, kWarpLanes> next = {};
};

} // namespace fsdpc::ptx
