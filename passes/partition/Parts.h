#pragma once

#include "dialects/fsdp/Fsdp.h"
#include "passes/partition/Cuts.h"

namespace fsdpc::partition {

/// Where a rank's parts start and end along one axis, as sizes. It declares the dimensions that those need.
class Parts {
public:
  /// The module has a mesh.
  Parts(mlir::ModuleOp module, llvm::StringRef axis);

  llvm::StringRef axis() const { return name; }
  int64_t ranks() const { return count; }
  const compute::Bounds &bounds() const { return known; }
  int64_t maximumOf(const Polynomial &size) const;
  Polynomial index();

  struct Run {
    Polynomial first;
    Polynomial size;
  };
  /// The consecutive indices of the cut's extent that this rank has, in order.
  llvm::SmallVector<Run, 2> runsOf(const Cut &cut);
  /// How many those are.
  Polynomial sizeOf(const Cut &cut);
  /// One of so many chunks of a range, which is cut as for so many ranks.
  Run chunkOf(const Polynomial &extent, int64_t chunks, const Polynomial &number);
  /// A new dimension that a call will bind.
  int64_t declareComputed(int64_t high, int64_t typical);

private:
  compute::DimOp declare(int64_t low, int64_t high);
  Polynomial minimum(const Polynomial &one, const Polynomial &other, int64_t low, int64_t high);

  mlir::ModuleOp module;
  llvm::StringRef name;
  int64_t count;
  compute::Bounds known;
};

} // namespace fsdpc::partition
