#pragma once

#include "runtime/support/Dtype.h"

#include <array>
#include <cstdint>
#include <span>

namespace fsdpc {

/// What a rank keeps for each element of its shards of the segments. All other state is declared by programs.
enum class Store : uint8_t {
  Weights,
  Gradients,
  /// The weights in bfloat16, for the segments that have such a copy.
  Rounded,
};
inline constexpr std::array kStores = {Store::Weights, Store::Gradients, Store::Rounded};

inline Dtype dtypeIn(Store store, Dtype weights) {
  if (store == Store::Rounded)
    return Dtype::BFloat16;
  return store == Store::Weights ? weights : gradientDtypeOf(weights);
}

/// Shards of segments and parts of declared state start at multiples of this.
inline constexpr int64_t kPartAlignmentBytes = 64;

inline int64_t alignedForPart(int64_t bytes) {
  return (bytes + kPartAlignmentBytes - 1) / kPartAlignmentBytes * kPartAlignmentBytes;
}

/// Some consecutive elements of a flattened tensor, perhaps none, and the memory that holds them, in any space.
struct Part {
  int64_t firstElement = 0;
  int64_t elements = 0;
  std::span<std::byte> bytes;
};

} // namespace fsdpc
