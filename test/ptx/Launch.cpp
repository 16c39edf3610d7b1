// Schedules the blocks of a grid, the warps of a block and the lanes of a warp.

#include "test/ptx/Code.h"

#include <climits>
#include <cstring>

namespace fsdpc::ptx {
namespace {

/// A float of any width that is made of these bytes is a NaN.
constexpr std::byte kPoison{0xFF};

LaneMask lanesAt(const Warp &warp, LaneMask among, int index) {
  LaneMask found = 0;
  forLanes(among, [&](int lane) { found |= static_cast<LaneMask>(warp.next[lane] == index) << lane; });
  return found;
}

void moveTo(Warp &warp, LaneMask mask, int index) {
  forLanes(mask, [&](int lane) { warp.next[lane] = index; });
}

int earliestOf(const Warp &warp, LaneMask among) {
  int earliest = INT_MAX;
  forLanes(among, [&](int lane) { earliest = std::min(earliest, warp.next[lane]); });
  return earliest;
}

LaneMask guarded(const Instruction &instruction, const Warp &warp, LaneMask mask) {
  if (!instruction.guard)
    return mask;
  const Lanes &predicate = warp.read(*instruction.guard);
  LaneMask holds = 0;
  for (int lane = 0; lane < kWarpLanes; ++lane)
    holds |= (predicate[lane] & 1) << lane;
  return mask & (instruction.guardIsNegated ? ~holds : holds);
}

void execute(const Instruction &instruction, Warp &warp, LaneMask mask) {
  try {
    if (instruction.rounding == FE_TONEAREST) {
      instruction.run(instruction, warp, mask);
      return;
    }
    std::fesetround(instruction.rounding);
    instruction.run(instruction, warp, mask);
    std::fesetround(FE_TONEAREST);
  } catch (const Error &error) {
    throw Error("warp ", warp.firstThread / kWarpLanes, " fails at '", instruction.text, "': ", error.what());
  }
}

/// Runs the lanes that are furthest behind, until they part, wait, or catch up with others.
void advance(Warp &warp) {
  const std::vector<Instruction> &instructions = warp.block->code.instructions;
  const LaneMask ready = warp.live & ~warp.waiting;
  int index = earliestOf(warp, ready);
  const LaneMask mask = lanesAt(warp, ready, index);
  for (const int others = earliestOf(warp, ready & ~mask); index < others;) {
    const Instruction &instruction = instructions[index];
    const LaneMask active = guarded(instruction, warp, mask);
    if (active == 0 || instruction.flow == Flow::Next) {
      if (active != 0)
        execute(instruction, warp, active);
      ++index;
    } else if (instruction.flow == Flow::Branch && active == mask) {
      index = instruction.offset;
    } else {
      moveTo(warp, mask & ~active, index + 1);
      moveTo(warp, active, instruction.flow == Flow::Branch ? instruction.offset : index);
      warp.live &= instruction.flow == Flow::Exit ? ~active : ~LaneMask{0};
      warp.waiting |= instruction.flow >= Flow::WarpSync ? active : 0;
      return;
    }
  }
  moveTo(warp, mask, index);
}

/// Runs an instruction between lanes for which all its members have arrived. Returns whether there was one.
bool releaseLanes(Warp &warp) {
  for (LaneMask rest = warp.waiting; rest != 0;) {
    const int index = earliestOf(warp, rest);
    const LaneMask arrived = lanesAt(warp, rest, index);
    rest &= ~arrived;
    const Instruction &instruction = warp.block->code.instructions[index];
    if (instruction.flow != Flow::WarpSync)
      continue;
    LaneMask complete = 0;
    forLanes(arrived, [&](int lane) {
      const LaneMask members = warp.read(instruction.operands.back())[lane];
      if ((members >> lane & 1) == 0)
        throw Error("lane ", lane, " is not in its own member mask at '", instruction.text, "'");
      complete |= static_cast<LaneMask>((members & warp.live & ~arrived) == 0) << lane;
    });
    if (complete == 0)
      continue;
    execute(instruction, warp, complete);
    moveTo(warp, complete, index + 1);
    warp.waiting &= ~complete;
    return true;
  }
  return false;
}

/// Returns the index of the barrier at which the warp stops, or nothing if it has exited.
std::optional<int> runToBarrier(Warp &warp) {
  do {
    while ((warp.live & ~warp.waiting) != 0)
      advance(warp);
  } while (releaseLanes(warp));
  if (warp.live == 0)
    return std::nullopt;
  const int index = earliestOf(warp, warp.live);
  const Instruction &instruction = warp.block->code.instructions[index];
  if (instruction.flow != Flow::Barrier || lanesAt(warp, warp.live, index) != warp.live)
    throw Error("warp ", warp.firstThread / kWarpLanes, " hangs: only some of its lanes reach '", instruction.text,
                "'");
  moveTo(warp, std::exchange(warp.waiting, 0), index + 1);
  return index;
}

/// As on a GPU, a barrier does not wait for threads that have exited.
void runBlock(std::vector<Warp> &warps) {
  for (std::optional<int> barrier = 0; barrier;) {
    barrier.reset();
    for (Warp &warp : warps) {
      const std::optional<int> reached = runToBarrier(warp);
      if (reached && barrier && reached != barrier)
        throw Error("its warps wait at different barriers");
      barrier = reached ? reached : barrier;
    }
  }
}

Dim3 positionOf(uint64_t number, Dim3 sizes) {
  return {static_cast<uint32_t>(number % sizes.x), static_cast<uint32_t>(number / sizes.x % sizes.y),
          static_cast<uint32_t>(number / sizes.x / sizes.y)};
}

uint64_t volumeOf(Dim3 sizes) { return uint64_t{sizes.x} * sizes.y * sizes.z; }

void start(Warp &warp, const Launch &launch, Dim3 block) {
  const uint64_t lanes = std::min<uint64_t>(volumeOf(launch.block) - warp.firstThread, kWarpLanes);
  warp.live = (uint64_t{1} << lanes) - 1;
  warp.next = {};
  for (int lane = 0; lane < kWarpLanes; ++lane) {
    Lanes *special = warp.registers;
    for (const Dim3 each : {positionOf(warp.firstThread + lane, launch.block), launch.block, block, launch.grid})
      for (const uint32_t value : {each.x, each.y, each.z})
        (*special++)[lane] = value;
    special[0][lane] = lane;
    special[1][lane] = warp.firstThread / kWarpLanes;
  }
}

} // namespace

void Kernel::launch(const Launch &launch) const {
  constexpr uint32_t kMaxGridHeight = 65535;
  const uint64_t threads = volumeOf(launch.block);
  if (threads == 0 || threads > maxThreads)
    throw Error(name, " takes blocks of 1 to ", maxThreads, " threads, and not of ", threads);
  if (volumeOf(launch.grid) == 0 || launch.grid.x > INT32_MAX ||
      std::max(launch.grid.y, launch.grid.z) > kMaxGridHeight)
    throw Error(name, " cannot have a grid of ", launch.grid.x, " x ", launch.grid.y, " x ", launch.grid.z, " blocks");

  Block block{*code, launch};
  for (size_t number = 0; const Parameter &parameter : parameters) {
    block.parameters.resize(parameter.offset + parameter.bytes, kPoison);
    std::memcpy(&block.parameters[parameter.offset], launch.arguments[number++], parameter.bytes);
  }
  const size_t warpCount = (threads + kWarpLanes - 1) / kWarpLanes;
  // The registers take megabytes, which a small launch should not have to map anew.
  thread_local std::vector<Lanes> registers;
  registers.resize(std::max(registers.size(), warpCount * code->registers));
  std::vector<Warp> warps(warpCount);
  for (size_t number = 0; number < warpCount; ++number)
    warps[number] = {&block, &registers[number * code->registers], static_cast<int>(number * kWarpLanes)};

  for (uint64_t number = 0; number < volumeOf(launch.grid); ++number) {
    block.shared.assign(code->sharedBytes + launch.dynamicSharedBytes, kPoison);
    block.local.assign(threads * code->localBytes, kPoison);
    for (Warp &warp : warps)
      start(warp, launch, positionOf(number, launch.grid));
    try {
      runBlock(warps);
    } catch (const Error &error) {
      throw Error(name, ", block ", number, ": ", error.what());
    }
  }
}

} // namespace fsdpc::ptx
