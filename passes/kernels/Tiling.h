#pragma once

#include "passes/kernels/Kernel.h"

namespace fsdpc {

/// The bytes of a GPU's widest access.
inline constexpr int64_t kVectorBytes = 16;
inline constexpr int64_t kWarpThreads = 32;

/// How the threads of a GPU share a kernel's loops. It is an attribute of the kernel, whose calls pass the grid.
struct Tiling {
  /// `kernel` has its loops merged.
  static Tiling choose(const Kernel &kernel, const compute::Bounds &bounds);
  static std::optional<Tiling> read(mlir::Operation *kernel);
  void write(mlir::Operation *kernel) const;

  mlir::AffineExpr countBlocks(const Kernel &kernel, mlir::MLIRContext *context) const;

  /// In a block.
  int64_t threads = 256;
  /// The adjacent columns that a thread takes as one vector.
  int64_t lanes = 1;
  /// The vectors that a thread holds at once. 0 means that it loops over a row, once for each op.
  int64_t vectors = 1;
  /// The threads of the team that shares a row. 0 means that each element is independent of the others.
  int64_t teamThreads = 0;
  /// With column sums: the number of teams, which is that of the partial sums. Otherwise each row has a team.
  int64_t teams = 0;
  /// Without teams: the loop along which a thread's vectors lie.
  int64_t unrolledLoop = 0;
  /// Without teams: the elements at the end of a single loop may be too few for a vector.
  int64_t hasRemainder = 0;
  int64_t indexBits = 32;
};

/// The bytes to which a load is aligned at the start of each row. It relies on every storage having `kVectorBytes`.
int64_t alignmentOf(const Kernel::Node &load, size_t rank);

} // namespace fsdpc
