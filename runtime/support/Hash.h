#pragma once

#include <cstdint>
#include <initializer_list>

namespace fsdpc {

/// Mixes numbers into one that looks unrelated to them, in the same way on every machine. Seeds
/// derive from it, so a change would alter the runs that users repeat or resume.
constexpr uint64_t mix(std::initializer_list<uint64_t> numbers) {
  uint64_t state = 0;
  for (const uint64_t number : numbers) {
    // The constants are SplitMix64's.
    state = (state ^ number) + 0x9E3779B97F4A7C15;
    state = (state ^ (state >> 30)) * 0xBF58476D1CE4E5B9;
    state = (state ^ (state >> 27)) * 0x94D049BB133111EB;
    state ^= state >> 31;
  }
  return state;
}

} // namespace fsdpc
