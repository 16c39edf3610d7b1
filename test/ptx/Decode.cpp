// Reads an instruction's name. Control flow and the instructions between lanes are here too.

#include "test/ptx/Code.h"

namespace fsdpc::ptx {
namespace {

/// What a lane gets where PTX leaves the value undefined. It is a NaN as f32, as bf16 and as the upper half of an f64.
constexpr uint64_t kUndefined = 0xFFFFFFFF;

enum ShuffleMode : uint8_t { Up, Down, Butterfly, Index };

void shuffle(const Instruction &instruction, Warp &warp, LaneMask mask) {
  const Lanes values = warp.read(instruction.operands[1]);
  forLanes(mask, [&](int lane) {
    const int distance = warp.read(instruction.operands[2])[lane] & 31;
    const uint64_t packed = warp.read(instruction.operands[3])[lane];
    const int segment = (packed >> 8) & 31;
    const int limit = (lane & segment) | (packed & 31 & ~segment);
    const int sources[] = {lane - distance, lane + distance, lane ^ distance, (lane & segment) | (distance & ~segment)};
    const bool isInRange = instruction.mode == Up ? sources[Up] >= limit : sources[instruction.mode] <= limit;
    const int source = isInRange ? sources[instruction.mode] : lane;
    const bool takesPart = ((mask & warp.read(instruction.operands[4])[lane]) >> source & 1) != 0;
    warp.registers[instruction.operands[0]][lane] = takesPart ? values[source] : kUndefined;
    if (instruction.secondResult)
      warp.registers[*instruction.secondResult][lane] = static_cast<uint64_t>(isInRange);
  });
}

void vote(const Instruction &instruction, Warp &warp, LaneMask mask) {
  LaneMask ballot = 0;
  forLanes(mask, [&](int lane) { ballot |= (warp.read(instruction.operands[1])[lane] & 1) << lane; });
  forLanes(mask, [&](int lane) {
    const LaneMask members = mask & warp.read(instruction.operands[2])[lane];
    const LaneMask ayes = ballot & members;
    const uint64_t outcomes[] = {ayes == members, ayes != 0, ayes == members || ayes == 0, ayes};
    warp.registers[instruction.operands[0]][lane] = outcomes[instruction.mode];
  });
}

void doNothing(const Instruction & /*instruction*/, Warp & /*warp*/, LaneMask /*mask*/) {}

Handler decodeControl(Spelling &spelling, Instruction &instruction) {
  const std::string_view opcode = spelling.opcode;
  const size_t operands = instruction.operands.size();
  if (opcode == "bra" || opcode == "ret" || opcode == "exit") {
    spelling.take("uni");
    instruction.flow = opcode == "bra" ? Flow::Branch : Flow::Exit;
    return doNothing;
  }
  if (opcode == "trap")
    return [](const Instruction &, Warp &, LaneMask) { throw Error("the kernel trapped"); };
  if (opcode == "membar" || opcode == "fence" || opcode == "prefetch") {
    spelling.modifiers.clear();
    return doNothing;
  }
  if (opcode == "activemask")
    return [](const Instruction &self, Warp &warp, LaneMask mask) {
      forLanes(mask, [&](int lane) { warp.registers[self.operands[0]][lane] = mask; });
    };
  if ((opcode == "bar" || opcode == "barrier") && operands == 1 && spelling.take("sync")) {
    spelling.take("cta");
    spelling.take("aligned");
    instruction.flow = spelling.take("warp") ? Flow::WarpSync : Flow::Barrier;
    return doNothing;
  }
  if ((opcode == "shfl" && operands == 5) || (opcode == "vote" && operands == 3)) {
    instruction.flow = Flow::WarpSync;
    instruction.mode = opcode == "shfl" ? spelling.takeOneOf({"up", "down", "bfly", "idx"})
                                        : spelling.takeOneOf({"all", "any", "uni", "ballot"});
    if (spelling.take("sync") && instruction.mode >= 0)
      return opcode == "shfl" ? shuffle : vote;
  }
  return nullptr;
}

} // namespace

std::optional<Type> typeNamed(std::string_view name) {
  if (name == "pred")
    return Type{Type::Unsigned, 1};
  if (name == "f16" || name == "f16x2" || name == "bf16" || name == "bf16x2")
    return Type{name[0] == 'b' ? Type::BFloat : Type::Float, 16, name.ends_with("x2")};
  if (name.empty() || std::string_view("busf").find(name[0]) == name.npos)
    return std::nullopt;
  const Type::Kind kind = name[0] == 'f' ? Type::Float : name[0] == 's' ? Type::Signed : Type::Unsigned;
  for (const uint8_t bits : {8, 16, 32, 64})
    if (name.substr(1) == std::to_string(bits))
      return Type{kind, bits};
  return std::nullopt;
}

Spelling::Spelling(std::string_view name, std::vector<int> widths)
    : opcode(name.substr(0, name.find('.'))), widths(std::move(widths)) {
  for (size_t dot = opcode.size(); dot < name.size(); dot += modifiers.back().size() + 1)
    modifiers.push_back(name.substr(dot + 1, name.find('.', dot + 1) - dot - 1));
}

bool Spelling::take(std::string_view modifier) { return std::erase(modifiers, modifier) > 0; }

int Spelling::takeOneOf(std::initializer_list<std::string_view> choices) {
  const auto *found = std::ranges::find_if(choices, [&](std::string_view choice) { return take(choice); });
  return found == choices.end() ? -1 : static_cast<int>(found - choices.begin());
}

std::optional<Type> Spelling::takeType() {
  for (auto modifier = modifiers.begin(); modifier != modifiers.end(); ++modifier) {
    if (const std::optional<Type> type = typeNamed(*modifier)) {
      modifiers.erase(modifier);
      return type;
    }
  }
  return std::nullopt;
}

bool decode(Spelling spelling, Instruction &instruction) {
  instruction.type = spelling.takeType().value_or(Type());
  instruction.source = spelling.takeType().value_or(instruction.type);
  for (const auto decoder : {decodeControl, decodeMemory, decodeArithmetic})
    if (instruction.run == nullptr)
      instruction.run = decoder(spelling, instruction);
  return instruction.run != nullptr && spelling.modifiers.empty();
}

} // namespace fsdpc::ptx
