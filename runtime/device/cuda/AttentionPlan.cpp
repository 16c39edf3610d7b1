#include "runtime/device/cuda/AttentionPlan.h"

#include "runtime/device/cpu/kernels/Visibility.h"
#include "runtime/support/Error.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/tensor.h>
#include <ATen/ops/where.h>

#include <unordered_set>

namespace fsdpc::cuda {
namespace {

/// Flash attention's grid has a row for each sequence.
constexpr int64_t kMaxSequences = 65535;
/// Its backward pads each sequence's float32 gradient by 128 tokens, which shorter sequences would be mostly made of.
constexpr int64_t kMinMeanLength = 32;

/// The first token of each run of equal groups in [batch, tokens], and then the end. Empty if a group has two runs.
std::vector<int32_t> findRuns(const at::Tensor &groups) {
  const auto rows = groups.accessor<const int64_t, 2>();
  std::vector<int32_t> starts;
  for (int64_t sample = 0; sample < rows.size(0); ++sample) {
    std::unordered_set<int64_t> seen;
    for (int64_t token = 0; token < rows.size(1); ++token) {
      if (token > 0 && rows[sample][token] == rows[sample][token - 1])
        continue;
      if (!seen.insert(rows[sample][token]).second)
        return {};
      starts.push_back(static_cast<int32_t>((sample * rows.size(1)) + token));
    }
  }
  starts.push_back(static_cast<int32_t>(groups.numel()));
  return starts;
}

} // namespace

at::Tensor withoutRepeats(at::Tensor tensor, int64_t dims) {
  for (int64_t dim = 0; dim < dims; ++dim)
    if (tensor.stride(dim) == 0)
      tensor = tensor.narrow(dim, 0, 1);
  return tensor;
}

AttentionPlan::AttentionPlan(AttentionOptions options, const at::Tensor &query, const at::Tensor &key,
                             int64_t tileQueries, bool isCapturing, const std::function<bool()> &flashTakesHeads)
    : options_(std::move(options)), query_(query), keys_(key.size(2)) {
  const int64_t queries = query.size(2);
  if (options_.before >= queries - 1)
    options_.before.reset();
  if (options_.after >= (options_.isCausal ? 0 : keys_ - 1))
    options_.after.reset();
  const bool hasGroups = options_.queryGroups.defined();
  if (!hasGroups && !options_.before && !options_.after)
    return;

  if (!hasGroups && !options_.mask.defined() && !options_.before && options_.after >= 0 &&
      *options_.after + queries <= keys_ && flashTakesHeads()) {
    causalKeys_ = *options_.after + queries;
    return;
  }

  const bool isOneTile = std::max(queries, keys_) <= tileQueries;
  const bool readsGroups = hasGroups && !options_.mask.defined() && !isOneTile;
  AttentionOptions known = options_;
  known.mask = known.queryGroups = known.keyGroups = at::Tensor();
  if (readsGroups && isCapturing)
    throw Error("the host reads the lengths of packed documents");
  if (readsGroups) {
    known.queryGroups = options_.queryGroups.cpu();
    known.keyGroups = options_.keyGroups.is_set_to(options_.queryGroups) ? known.queryGroups : options_.keyGroups.cpu();
  }
  // To flash attention, a negative side of the window has no limit.
  if (!options_.mask.defined() && hasGroups == readsGroups && queries == keys_ && options_.before.value_or(0) >= 0 &&
      options_.after.value_or(0) >= 0 && flashTakesHeads())
    sequences_ = findSequences(known);
  if (sequences_)
    return;
  if (isOneTile)
    options_ = optionsFor({0, queries, 0, keys_});
  else
    cutTiles(known, tileQueries);
}

std::optional<Sequences> AttentionPlan::findSequences(const AttentionOptions &known) const {
  const int64_t tokens = query_.size(0) * keys_;
  const int64_t maxSequences = std::min(kMaxSequences, tokens / kMinMeanLength);
  const at::TensorOptions int32 = query_.options().dtype(at::kInt);
  if (tokens > std::numeric_limits<int32_t>::max() || query_.size(0) > maxSequences)
    return std::nullopt;
  if (!known.queryGroups.defined())
    return Sequences{at::arange(0, tokens + 1, keys_, int32), keys_};

  const std::vector<int32_t> starts = findRuns(known.queryGroups);
  if (starts.empty() || std::ssize(starts) - 1 > maxSequences || !known.queryGroups.equal(known.keyGroups))
    return std::nullopt;
  int32_t maxLength = 0;
  for (size_t number = 1; number < starts.size(); ++number)
    maxLength = std::max(maxLength, starts[number] - starts[number - 1]);
  return Sequences{at::tensor(starts, at::kInt).to(int32), maxLength};
}

void AttentionPlan::cutTiles(const AttentionOptions &known, int64_t tileQueries) {
  const int64_t queries = query_.size(2);
  const int64_t samples = known.queryGroups.defined() ? query_.size(0) : 1;
  const cpu::Visibility visibility(known, queries, keys_);
  for (int64_t first = 0; first < queries; first += tileQueries) {
    const int64_t end = std::min(first + tileQueries, queries);
    cpu::KeyRange seen;
    for (int64_t sample = 0; sample < samples; ++sample)
      for (int64_t query = first; query < end; ++query)
        seen = seen.join(visibility.rangeOf(sample, 0, query));
    // The kernels need a key, which the tile's mask then hides.
    if (seen.isEmpty())
      seen = {0, 1};
    tiles_.push_back({first, end - first, seen.begin, seen.size()});
  }
}

AttentionOptions AttentionPlan::optionsFor(const Tile &tile) const {
  const int64_t diagonal = tile.firstQuery - tile.firstKey;
  at::Tensor visible = at::ones({tile.queries, tile.keys}, query_.options().dtype(at::kBool));
  if (options_.after || options_.isCausal)
    visible.tril_(diagonal + options_.after.value_or(0));
  if (options_.before)
    visible.triu_(diagonal - *options_.before);
  if (options_.queryGroups.defined()) {
    const at::Tensor ofQueries = withoutRepeats(options_.queryGroups.narrow(1, tile.firstQuery, tile.queries), 1);
    const at::Tensor ofKeys = withoutRepeats(options_.keyGroups.narrow(1, tile.firstKey, tile.keys), 1);
    visible = visible.logical_and(ofQueries.unsqueeze(2).eq(ofKeys.unsqueeze(1)).unsqueeze(1));
  }
  if (options_.mask.defined()) {
    const at::Tensor mask =
        withoutRepeats(options_.mask.narrow(2, tile.firstQuery, tile.queries).narrow(3, tile.firstKey, tile.keys), 3);
    visible = mask.scalar_type() == at::kBool ? visible.logical_and(mask)
                                              : at::where(visible, mask, -std::numeric_limits<double>::infinity());
  }
  const at::Tensor mask = visible.expand({query_.size(0), query_.size(1), tile.queries, tile.keys});
  return AttentionOptions(std::array<c10::IValue, 4>{mask, options_.dropout, false, options_.scale});
}

} // namespace fsdpc::cuda
