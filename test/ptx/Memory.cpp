// Loads, stores and atomics. Each access is checked for its alignment and its bounds.

#include "test/ptx/Code.h"

#include <cstring>

namespace fsdpc::ptx {
namespace {

using Pointers = std::array<std::byte *, kWarpLanes>;

void checkGlobal(const Block &block, uint64_t address, size_t bytes, bool writes) {
  constexpr uint64_t kFirstPageEnd = 4096;
  if (bytes == 0)
    return;
  if (auto after = block.code.variables->upper_bound(address); after != block.code.variables->begin())
    if (--after; address + bytes <= after->first + after->second.size())
      return;
  const auto *start = std::bit_cast<const void *>(address);
  if (address < kFirstPageEnd || (block.launch.allows && !block.launch.allows(start, bytes, writes)))
    throw Error("it may not ", writes ? "write " : "read ", bytes, " bytes of global memory at ", start);
}

std::byte *locateInBlock(const Warp &warp, int lane, Space space, uint64_t offset, size_t bytes, bool writes) {
  Block &block = *warp.block;
  std::span<std::byte> memory = space == Space::Shared ? block.shared : block.parameters;
  if (space == Space::Local)
    memory = std::span(block.local).subspan((warp.firstThread + lane) * block.code.localBytes, block.code.localBytes);
  if (offset + bytes > memory.size())
    throw Error("it reaches byte ", offset + bytes, " of a state space that has ", memory.size());
  if (writes && space == Space::Parameter)
    throw Error("it writes a parameter");
  return &memory[offset];
}

Pointers locate(const Instruction &instruction, const Warp &warp, LaneMask mask, int operand, bool writes) {
  const size_t bytes = instruction.mode * (instruction.type.bits / 8) * (instruction.type.isPair ? 2 : 1);
  const Lanes &bases = warp.read(instruction.operands[operand]);
  Pointers pointers;
  // The range of global memory that the latest lanes cover.
  uint64_t begin = 0;
  uint64_t end = 0;
  forLanes(mask, [&](int lane) {
    const uint64_t address = bases[lane] + instruction.offset;
    if ((address & (bytes - 1)) != 0)
      throw Error("the address ", std::bit_cast<const void *>(address), " is not aligned to ", bytes, " bytes");
    const Space space = instruction.space == Space::Generic ? static_cast<Space>(address >> 60) : instruction.space;
    if (space > Space::Global && space <= Space::Parameter) {
      pointers[lane] = locateInBlock(warp, lane, space, static_cast<uint32_t>(address), bytes, writes);
      return;
    }
    if (address < begin || address > end) {
      checkGlobal(*warp.block, begin, end - begin, writes);
      begin = end = address;
    }
    end = std::max(end, address + bytes);
    pointers[lane] = std::bit_cast<std::byte *>(address);
  });
  checkGlobal(*warp.block, begin, end - begin, writes);
  return pointers;
}

template <typename Word> void load(const Instruction &instruction, Warp &warp, LaneMask mask) {
  const Pointers pointers = locate(instruction, warp, mask, instruction.mode, /*writes=*/false);
  for (int part = 0; part < instruction.mode; ++part) {
    Lanes &result = warp.registers[instruction.operands[part]];
    forLanes(mask, [&](int lane) {
      Word word;
      std::memcpy(&word, pointers[lane] + (part * sizeof(Word)), sizeof(Word));
      result[lane] = instruction.type.kind == Type::Signed ? instruction.type.extend(word) : word;
    });
  }
}

template <typename Word> void store(const Instruction &instruction, Warp &warp, LaneMask mask) {
  const Pointers pointers = locate(instruction, warp, mask, 0, /*writes=*/true);
  for (int part = 0; part < instruction.mode; ++part) {
    const Lanes &values = warp.read(instruction.operands[part + 1]);
    forLanes(mask, [&](int lane) { std::memcpy(pointers[lane] + (part * sizeof(Word)), &values[lane], sizeof(Word)); });
  }
}

enum class Atomic : uint8_t { Add, Min, Max, And, Or, Xor, Increment, Exchange, CompareAndSwap };

uint64_t combine(Atomic operation, Type type, uint64_t old, uint64_t operand, uint64_t last) {
  const auto sum = [&](int shift) {
    return fromDouble(type, toDouble(type, old >> shift) + toDouble(type, operand >> shift)) << shift;
  };
  const uint64_t a = type.extend(old);
  const uint64_t b = type.extend(operand);
  const bool isLess = type.kind == Type::Signed ? static_cast<int64_t>(a) < static_cast<int64_t>(b) : a < b;
  switch (operation) {
  case Atomic::Add:
    return type.isFloat() ? sum(0) | (type.isPair ? sum(16) : 0) : a + b;
  case Atomic::Min:
    return isLess ? a : b;
  case Atomic::Max:
    return isLess ? b : a;
  case Atomic::And:
    return a & b;
  case Atomic::Or:
    return a | b;
  case Atomic::Xor:
    return a ^ b;
  case Atomic::Increment:
    return isLess ? a + 1 : 0;
  case Atomic::Exchange:
    return b;
  case Atomic::CompareAndSwap:
    return a == b ? last : a;
  }
  return 0;
}

/// `red` is an `atom` without the first operand.
template <Atomic kOperation> void atomic(const Instruction &instruction, Warp &warp, LaneMask mask) {
  const int address = instruction.operands.size() > 2 ? 1 : 0;
  const size_t bytes = instruction.type.isPair ? 4 : instruction.type.bits / 8;
  const Pointers pointers = locate(instruction, warp, mask, address, /*writes=*/true);
  forLanes(mask, [&](int lane) {
    uint64_t old = 0;
    std::memcpy(&old, pointers[lane], bytes);
    const uint64_t updated =
        combine(kOperation, instruction.type, old, warp.read(instruction.operands[address + 1])[lane],
                warp.read(instruction.operands.back())[lane]);
    std::memcpy(pointers[lane], &updated, bytes);
    if (address > 0)
      warp.registers[instruction.operands[0]][lane] = old;
  });
}

void convertAddress(const Instruction &instruction, Warp &warp, LaneMask mask) {
  forLanes(mask, [&](int lane) {
    warp.registers[instruction.operands[0]][lane] = warp.read(instruction.operands[1])[lane] + instruction.offset;
  });
}

Space takeSpace(Spelling &spelling) {
  if (spelling.takeOneOf({"global", "const"}) >= 0)
    return Space::Global;
  if (spelling.takeOneOf({"shared", "shared::cta"}) >= 0)
    return Space::Shared;
  if (spelling.takeOneOf({"param", "param::entry"}) >= 0)
    return Space::Parameter;
  return spelling.take("local") ? Space::Local : Space::Generic;
}

/// Threads run one at a time, so neither ordering nor caching changes what they see.
void dropHints(Spelling &spelling) {
  for (const std::string_view hint : {"volatile", "weak", "relaxed", "acquire", "release", "acq_rel", "cta", "gpu",
                                      "sys", "nc", "ca", "cg", "cs", "lu", "cv", "wb", "wt", "noftz"})
    spelling.take(hint);
  std::erase_if(spelling.modifiers, [](std::string_view hint) {
    return hint.starts_with("L1::") || (hint.starts_with("L2::") && hint != "L2::cache_hint");
  });
}

} // namespace

Handler decodeMemory(Spelling &spelling, Instruction &instruction) {
  const std::string_view opcode = spelling.opcode;
  if (opcode == "cvta") {
    const uint64_t window = windowOf(takeSpace(spelling));
    instruction.offset = spelling.take("to") ? -window : window;
    return convertAddress;
  }
  if (opcode != "ld" && opcode != "ldu" && opcode != "st" && opcode != "atom" && opcode != "red")
    return nullptr;
  instruction.space = takeSpace(spelling);
  dropHints(spelling);
  if (opcode == "atom" || opcode == "red") {
    using enum Atomic;
    constexpr Handler kAtomics[] = {
        nullptr,    atomic<Add>, atomic<Min>,       atomic<Max>,      atomic<And>,
        atomic<Or>, atomic<Xor>, atomic<Increment>, atomic<Exchange>, atomic<CompareAndSwap>};
    instruction.mode = 1;
    return kAtomics[spelling.takeOneOf({"add", "min", "max", "and", "or", "xor", "inc", "exch", "cas"}) + 1];
  }
  instruction.mode = 1 << (spelling.takeOneOf({"v2", "v4"}) + 1);
  if (std::ssize(instruction.operands) != instruction.mode + 1 || instruction.type.isPair || instruction.type.bits < 8)
    return nullptr;
  constexpr Handler kLoads[] = {load<uint8_t>, load<uint16_t>, load<uint32_t>, load<uint64_t>};
  constexpr Handler kStores[] = {store<uint8_t>, store<uint16_t>, store<uint32_t>, store<uint64_t>};
  return (opcode == "st" ? kStores : kLoads)[std::countr_zero(instruction.type.bits / 8U)];
}

} // namespace fsdpc::ptx
