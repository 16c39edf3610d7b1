#pragma once

// Pieces for loops that the compiler vectorises.

#include <bit>
#include <cstdint>

/// Compiles a function for AVX-512, AVX2 and plain x86-64; the loader picks what the processor has. It does so
/// before ThreadSanitizer is ready.
#if defined(__x86_64__) && !defined(__SANITIZE_THREAD__)
#define FSDPC_VECTORISED __attribute__((target_clones("arch=x86-64-v4", "arch=x86-64-v3", "default")))
#else
#define FSDPC_VECTORISED
#endif

namespace fsdpc::cpu {

/// e^x for x up to 88, within two units in the last place. NaN stays NaN, and what would be
/// subnormal is 0.
[[gnu::always_inline]] inline float vectorExp(float x) {
  // Adding this leaves round(x / ln 2) in the low bits of the mantissa.
  constexpr float kRounder = 12582912.0F;
  const float shifted = (x * 1.44269504F) + kRounder;
  const float twos = shifted - kRounder;
  // ln 2 in two parts; the first has so few bits that its product is exact.
  const float rest = (x - (twos * 0.693359375F)) + (twos * 2.12194440e-4F);
  float series = 1.0F / 5040;
  series = (series * rest) + (1.0F / 720);
  series = (series * rest) + (1.0F / 120);
  series = (series * rest) + (1.0F / 24);
  series = (series * rest) + (1.0F / 6);
  series = (series * rest) + 0.5F;
  series = (series * rest) + 1;
  series = (series * rest) + 1;
  const auto power = std::bit_cast<float>((std::bit_cast<uint32_t>(shifted) + 127) << 23);
  return x < -87.0F ? 0 : series * power;
}

/// Decides which elements dropout keeps. Each decision is a function of the key and the index
/// alone, so neither threads nor recomputation change it.
class DropoutMask {
public:
  DropoutMask(uint64_t key, double probability)
      : offset_(static_cast<uint32_t>(key)), twist_(static_cast<uint32_t>(key >> 32)),
        threshold_(static_cast<uint32_t>(probability * (1U << 31))) {}

  [[gnu::always_inline]] bool keeps(uint32_t index) const {
    return scramble(scramble(index + offset_) ^ twist_) >> 1 >= threshold_;
  }

  /// What the kept elements are multiplied by.
  static float scaleFor(double probability) { return probability < 1 ? static_cast<float>(1 / (1 - probability)) : 0; }

private:
  /// The constants are those of MurmurHash3's finaliser.
  [[gnu::always_inline]] static uint32_t scramble(uint32_t bits) {
    bits = (bits ^ (bits >> 16)) * 0x85EBCA6BU;
    bits = (bits ^ (bits >> 13)) * 0xC2B2AE35U;
    return bits ^ (bits >> 16);
  }

  uint32_t offset_;
  uint32_t twist_;
  uint32_t threshold_;
};

} // namespace fsdpc::cpu
