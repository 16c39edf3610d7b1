#pragma once

// How the kernels of Kernels.cu divide their work among blocks. The kernels and their launches share it.

#include "runtime/device/Update.h"

#include <span>
#include <vector>

namespace fsdpc::cuda {

inline constexpr int kWarpThreads = 32;
inline constexpr int kMaxBlockThreads = 1024;
/// Of the widest load or store.
inline constexpr int kVectorBytes = 16;

/// The update, sum and rounding kernels have blocks of this size.
inline constexpr int kBlockThreads = 256;
inline constexpr int64_t kUpdatedPerBlock = 1 << 14;
inline constexpr int64_t kRoundedPerBlock = 1 << 12;

/// The ranges of one launch. It is the kernel's argument, and so must stay under 4 KiB.
struct RangeTable {
  static constexpr int kMaxRanges = 48;

  UpdateRange ranges[kMaxRanges] = {};
  /// For each range, the first block after its own.
  int ends[kMaxRanges] = {};
  int count = 0;

  int blocks() const { return ends[count - 1]; }
};
static_assert(sizeof(RangeTable) + sizeof(GradientScale) < 4000);

inline std::vector<RangeTable> tablesFor(std::span<const UpdateRange> ranges) {
  std::vector<RangeTable> tables;
  for (const UpdateRange &range : ranges) {
    if (range.elements == 0)
      continue;
    if (tables.empty() || tables.back().count == RangeTable::kMaxRanges)
      tables.emplace_back();
    RangeTable &table = tables.back();
    const auto blocks = static_cast<int>((range.elements + kUpdatedPerBlock - 1) / kUpdatedPerBlock);
    table.ends[table.count] = (table.count > 0 ? table.blocks() : 0) + blocks;
    table.ranges[table.count++] = range;
  }
  return tables;
}

/// The argument of the loss kernels, which take one block for each row.
struct LossRows {
  void *logits;
  /// In elements, as is `labelStride`.
  int64_t rowStride;
  const int64_t *labels;
  int64_t labelStride;
  int64_t ignoredLabel;
  double *losses;
  int classes;
  bool wantsGradient;
};

} // namespace fsdpc::cuda
