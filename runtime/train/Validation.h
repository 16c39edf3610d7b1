#pragma once

#include "runtime/data/Loader.h"
#include "runtime/exec/Trainer.h"

namespace fsdpc {

/// Evaluates on a file's samples, each exactly once, on any number of ranks.
class Validation {
public:
  /// Takes the first `maxSamples` or, with 0, all. It checks them, and involves no other rank.
  Validation(Trainer &trainer, const Manifest &manifest, const std::filesystem::path &path, int64_t maxSamples,
             TokenBits tokenBits);

  /// Collective.
  Reports run();

private:
  /// Batches are full, as far as that leaves enough samples for the smallest that the later ones may be.
  int64_t startOf(int64_t batch) const;

  Trainer &trainer_;
  Loader loader_;
  DimInfo batchSizes_;
  int64_t samples_;
  int64_t batches_;
};

} // namespace fsdpc
