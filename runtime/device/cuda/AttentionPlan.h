#pragma once

// How attention with groups or a window is dealt to ATen's kernels, none of which takes all of our options.

#include "runtime/device/AttentionOptions.h"

#include <vector>

namespace fsdpc::cuda {

/// Consecutive queries of all samples, and consecutive keys that include every one that those queries see.
struct Tile {
  int64_t firstQuery = 0;
  int64_t queries = 0;
  int64_t firstKey = 0;
  int64_t keys = 0;
};

/// The tokens of all samples in one row, cut into sequences that attend only to themselves.
struct Sequences {
  /// int32 on the device: the first token of each sequence, and then the number of tokens.
  at::Tensor starts;
  int64_t maxLength = 0;
};

class AttentionPlan {
public:
  /// `query` and `key` are [batch, heads, tokens, width]. `flashTakesHeads` is asked only if the answer matters.
  ///
  /// Groups that come without a mask are read on the host, which waits for the GPU, unless one tile holds all scores.
  /// With `isCapturing`, that throws.
  AttentionPlan(AttentionOptions options, const at::Tensor &query, const at::Tensor &key, int64_t tileQueries,
                bool isCapturing, const std::function<bool()> &flashTakesHeads);

  /// The options, without those sides of the window that hide nothing.
  const AttentionOptions &options() const { return options_; }
  /// Given if one call of variable-length flash attention does the work.
  const std::optional<Sequences> &sequences() const { return sequences_; }
  /// Given if the queries are causal and end at an inner key, as a rank's part of a sequence does. One call of flash
  /// attention on so many keys then does the work, since that aligns the last query with the last key.
  std::optional<int64_t> causalKeys() const { return causalKeys_; }
  /// Not empty if the work takes a call for each tile. With none of these three, one call takes `options`.
  const std::vector<Tile> &tiles() const { return tiles_; }
  /// Options for a tile's queries and keys alone, whose mask does all the hiding.
  AttentionOptions optionsFor(const Tile &tile) const;

private:
  /// `known` is the options, with their groups on the host or without them.
  std::optional<Sequences> findSequences(const AttentionOptions &known) const;
  void cutTiles(const AttentionOptions &known, int64_t tileQueries);

  AttentionOptions options_;
  at::Tensor query_;
  int64_t keys_;
  std::optional<Sequences> sequences_;
  std::optional<int64_t> causalKeys_;
  std::vector<Tile> tiles_;
};

/// The tensor with size 1 in those of its first `dims` dimensions along which it is broadcast.
at::Tensor withoutRepeats(at::Tensor tensor, int64_t dims);

} // namespace fsdpc::cuda
