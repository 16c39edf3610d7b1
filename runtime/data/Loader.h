#pragma once

#include "runtime/data/Dataset.h"
#include "runtime/exec/Batch.h"

namespace fsdpc {

/// Where the sample at a position of a shuffled pass over `count` samples is. It is computed, not
/// stored, so memory does not grow with the data.
int64_t shuffledIndex(int64_t position, int64_t count, uint64_t key);

/// Deals a dataset's samples out to the ranks, pass after pass.
///
/// A step takes the next `globalBatch` samples and cuts them into batches; batch n goes to rank n
/// modulo the ranks. So the samples of a step depend on its position alone.
class Loader {
public:
  struct Options {
    /// The position in the order of dealing, which a mesh changes.
    int rank = 0;
    int ranks = 1;
    /// 0 gives each rank one full batch.
    int64_t globalBatch = 0;
    /// Without it, samples come in the file's order.
    std::optional<uint64_t> shuffleSeed;
  };

  Loader(std::unique_ptr<Dataset> dataset, const Manifest &manifest, Options options);

  int64_t samples() const { return dataset_->samples(); }
  std::vector<Extent> extents() const { return dataset_->extents(); }
  int64_t globalBatch() const { return options_.globalBatch; }
  /// The length of a sample if the model embeds tokens, and otherwise 1.
  int64_t tokensPerSample() const;

  /// This rank's batches for the step that starts `position` samples into training. They last until the next call.
  std::vector<Batch> batchesAt(int64_t position);

  /// One batch, of the `count` samples from `position` on. It lasts until the next call of either.
  Batch batchAt(int64_t position, int64_t count);

  /// Reads this rank's share of the samples from `first` to `end`, so that bad data stops a run before it starts.
  void check(int64_t first, int64_t end) const;

private:
  /// A batch for each (position, count).
  std::vector<Batch> read(const std::vector<std::pair<int64_t, int64_t>> &runs);
  int64_t sampleAt(int64_t position) const;
  int64_t sampleBytes(size_t input) const;

  std::unique_ptr<Dataset> dataset_;
  std::vector<InputInfo> inputs_;
  Options options_;
  int64_t batchSize_;
  /// For each input, this rank's samples of one step.
  std::vector<std::vector<std::byte>> storage_;
};

} // namespace fsdpc
