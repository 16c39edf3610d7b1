#pragma once

#include "runtime/device/Update.h"

#include <algorithm>
#include <span>
#include <vector>

namespace fsdpc::cuda {

/// Ranges that one launch of one kernel updates.
struct UpdateLaunch {
  explicit UpdateLaunch(const UpdateRange &first) : kernel(first.kernel), gradientBytes(first.elementBytes[0]) {
    std::ranges::fill(table.first_blocks, INT32_MAX);
  }

  /// Returns false if the range needs another kernel, or the table is full.
  bool tryAdd(const UpdateRange &range) {
    const size_t tensors = kernel != nullptr ? range.tensorCount : 1;
    const size_t rangeWords = FSDPC_UPDATE_WORD_TENSORS + tensors;
    if (range.kernel != kernel || range.elementBytes[0] != gradientBytes || ranges == FSDPC_UPDATE_TABLE_RANGES ||
        (ranges + 1) * rangeWords > FSDPC_UPDATE_TABLE_WORDS)
      return false;
    int64_t *words = table.words + (ranges * rangeWords);
    words[FSDPC_UPDATE_WORD_ELEMENTS] = range.elements;
    words[FSDPC_UPDATE_WORD_NUMBERS] = reinterpret_cast<int64_t>(range.numbers);
    for (size_t number = 0; number < tensors; ++number)
      words[FSDPC_UPDATE_WORD_TENSORS + number] = reinterpret_cast<int64_t>(range.tensors[number]);
    table.first_blocks[ranges++] = blocks;
    blocks += static_cast<int32_t>((range.elements + FSDPC_UPDATE_BLOCK_ELEMENTS - 1) / FSDPC_UPDATE_BLOCK_ELEMENTS);
    return true;
  }

  /// Null for a launch that only sums squares.
  const UpdateKernel *kernel;
  size_t gradientBytes;
  fsdpc_update_table table = {};
  size_t ranges = 0;
  int32_t blocks = 0;
};

/// As few launches as the tables allow, in an order that depends only on that of the ranges.
inline std::vector<UpdateLaunch> launchesFor(std::span<const UpdateRange> ranges) {
  std::vector<UpdateLaunch> launches;
  for (const UpdateRange &range : ranges)
    if (range.elements > 0 && std::ranges::none_of(launches, [&](UpdateLaunch &each) { return each.tryAdd(range); }))
      launches.emplace_back(range).tryAdd(range);
  return launches;
}

} // namespace fsdpc::cuda
