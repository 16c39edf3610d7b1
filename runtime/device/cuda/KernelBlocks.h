#pragma once

// How the kernels of Kernels.cu divide their work among blocks. The kernels and their launches share it.

#include "runtime/include/fsdpc/update_abi.h"

namespace fsdpc::cuda {

inline constexpr int kWarpThreads = 32;
inline constexpr int kMaxBlockThreads = 1024;
/// Of the widest load or store.
inline constexpr int kVectorBytes = 16;

/// The kernels that sum and round have blocks of this size.
inline constexpr int kBlockThreads = FSDPC_UPDATE_THREADS;
inline constexpr int64_t kRoundedPerBlock = 1 << 12;

/// A block of the largest size sums so many columns, which are one sector of each row.
inline constexpr int kSummedColumns = 8;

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
